//! The key check: does each writer's template match a reader's, and are the readers' distinct?

use std::fmt;

use cachekit_syntax::Template;

/// The templates of one annotated function, or of one dependency, as its macro registers them.
#[doc(hidden)]
pub struct Declaration {
    pub access: Access,
    pub function: &'static str,
    pub location: &'static str,
    pub keys: &'static [DeclaredTemplate],
    pub tags: &'static [DeclaredTemplate],
}

#[doc(hidden)]
pub struct DeclaredTemplate {
    pub text: &'static str,
    /// The placeholders that are known to be integers.
    pub integers: &'static [&'static str],
    /// Whether a placeholder's type is one whose equal values can make different keys.
    pub many_spellings: bool,
}

#[doc(hidden)]
#[derive(PartialEq)]
pub enum Access {
    Reader,
    BatchReader,
    Writer,
    /// Depends on the keys and tags, and stores nothing under them.
    Dependent,
}

inventory::collect!(Declaration);

/// Compares the key templates of every annotated function in the program. Run it in a test.
///
/// It finds writers whose key or tag matches no reader's, and dependencies that match nothing,
/// which are usually typos. It also finds readers whose keys can be the same, and placeholders
/// whose equal values can make different keys.
///
/// ```standalone_crate
/// use cachekit::{KeyCheck, cached, evicts};
///
/// #[cached(key = "product:{id}")]
/// async fn find(id: i64) -> String { /* … */ String::new() }
///
/// #[evicts(key = "products:{id}")]
/// async fn rename(id: i64) { /* … */ }
///
/// let problems = KeyCheck::new().problems();
/// assert!(problems[0].to_string().contains("\"products:{id}\", which no reader caches"));
/// ```
///
/// It sees the templates in attributes, those inside a `key!` there included, and those written as
/// `depends_on(key!(…))` or `depends_on_tag(key!(…))` in any function. It does not see calls to
/// [`Cache`](crate::Cache)'s methods, nor which cache a function uses.
#[derive(Clone, Debug, Default)]
#[must_use = "call `assert_ok` or `problems`"]
pub struct KeyCheck {
    modules: Vec<String>,
    ignored: Vec<String>,
}

/// What [`KeyCheck`] found.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum KeyProblem {
    /// A writer evicts a key that no reader caches or depends on.
    UnreadKey(TemplateUse),
    /// A writer evicts a tag that no reader carries or depends on.
    UnreadTag(TemplateUse),
    /// A reader depends on a key that no writer evicts and no reader caches.
    UnknownKey(TemplateUse),
    /// A reader depends on a tag that no writer evicts and no reader carries.
    UnknownTag(TemplateUse),
    /// Two readers can make the same key, and would then return each other's values.
    Collision(TemplateUse, TemplateUse),
    /// A placeholder is a decimal, or a time with an offset. Equal values such as `1.5` and `1.50`
    /// make different keys, so a writer can miss a reader's entry.
    ManySpellings(TemplateUse),
}

/// A template in a function's attribute or in a dependency.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct TemplateUse {
    /// The function's module and name. For a `depends_on` or `depends_on_tag`, only the module.
    pub function: &'static str,
    /// The file and line of the attribute or the call.
    pub location: &'static str,
    /// The template.
    pub template: String,
}

impl KeyCheck {
    /// A check of the whole program.
    pub fn new() -> Self {
        Self::default()
    }

    /// Looks only at this module and those inside it, for a program with several caches. Repeat
    /// it to add modules.
    pub fn within(mut self, module: &str) -> Self {
        self.modules.push(format!("{module}::"));
        self
    }

    /// Reports nothing about this template: one that another service reads, for example.
    pub fn ignore(mut self, template: &str) -> Self {
        self.ignored.push(template.to_owned());
        self
    }

    /// Everything that is wrong, in a stable order.
    #[must_use]
    pub fn problems(&self) -> Vec<KeyProblem> {
        let declared = |accesses: &[Access]| {
            let all = inventory::iter::<Declaration>();
            let all = all.filter(|d| accesses.contains(&d.access) && self.covers(d.function));
            let all = Vec::from_iter(all);
            (patterns(&all, |d| d.keys), patterns(&all, |d| d.tags))
        };
        let (read_keys, read_tags) = declared(&[Access::Reader, Access::BatchReader]);
        let (written_keys, written_tags) = declared(&[Access::Writer]);
        let (needed_keys, needed_tags) = declared(&[Access::Dependent]);

        let mut problems = Vec::new();
        let mut unmatched = |these: &[Pattern], others: [&[Pattern]; 2], problem: fn(_) -> _| {
            let is_matched = |this| others.into_iter().flatten().any(|o| o.overlaps(this));
            let unmatched = these.iter().filter(|this| !is_matched(this));
            problems.extend(unmatched.filter_map(|p| self.reportable(p)).map(problem));
        };
        use KeyProblem::{UnknownKey, UnknownTag, UnreadKey, UnreadTag};
        unmatched(&written_keys, [&read_keys, &needed_keys], UnreadKey);
        unmatched(&written_tags, [&read_tags, &needed_tags], UnreadTag);
        unmatched(&needed_keys, [&read_keys, &written_keys], UnknownKey);
        unmatched(&needed_tags, [&read_tags, &written_tags], UnknownTag);

        for (place, one) in read_keys.iter().enumerate() {
            for other in read_keys[..place]
                .iter()
                .filter(|other| one.collides_with(other))
            {
                if let (Some(a), Some(b)) = (self.reportable(one), self.reportable(other)) {
                    problems.push(KeyProblem::Collision(a.clone().min(b.clone()), a.max(b)));
                }
            }
        }
        let all = [
            read_keys,
            read_tags,
            written_keys,
            written_tags,
            needed_tags,
        ];
        let spelled = all.iter().flatten().filter(|p| p.template.many_spellings);
        let spelled = spelled.filter_map(|pattern| self.reportable(pattern));
        problems.extend(spelled.map(KeyProblem::ManySpellings));
        problems.sort();
        problems
    }

    /// Passes if there are no [`problems`](Self::problems).
    ///
    /// # Panics
    ///
    /// If there are, with one line for each.
    #[track_caller]
    pub fn assert_ok(&self) {
        let lines: Vec<_> = self.problems().iter().map(KeyProblem::to_string).collect();
        assert!(
            lines.is_empty(),
            "the key check failed:\n{}",
            lines.join("\n")
        );
    }

    fn covers(&self, function: &str) -> bool {
        let path = format!("{function}::");
        self.modules.is_empty() || self.modules.iter().any(|module| path.starts_with(module))
    }

    fn reportable(&self, pattern: &Pattern) -> Option<TemplateUse> {
        let template = pattern.template.text.to_owned();
        (!self.ignored.contains(&template)).then_some(TemplateUse {
            function: pattern.owner.function,
            location: pattern.owner.location,
            template,
        })
    }
}

impl fmt::Display for KeyProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let who = |used: &TemplateUse| format!("`{}` ({})", used.function, used.location);
        match self {
            Self::UnreadKey(key) => {
                write!(
                    f,
                    "{} evicts the key {:?}, which no reader caches",
                    who(key),
                    key.template
                )
            }
            Self::UnreadTag(tag) => {
                write!(
                    f,
                    "{} evicts the tag {:?}, which no reader carries",
                    who(tag),
                    tag.template
                )
            }
            Self::UnknownKey(key) => write!(
                f,
                "{} depends on the key {:?}, which no writer evicts and no reader caches",
                who(key),
                key.template
            ),
            Self::UnknownTag(tag) => write!(
                f,
                "{} depends on the tag {:?}, which no writer evicts and no reader carries",
                who(tag),
                tag.template
            ),
            Self::Collision(one, other) => write!(
                f,
                "{} caches {:?} and {} caches {:?}, which can be the same key",
                who(one),
                one.template,
                who(other),
                other.template
            ),
            Self::ManySpellings(key) => write!(
                f,
                "{} puts a decimal or a time with an offset in {:?}, so equal values can make different keys: give `key!` one spelling, such as `price = price.normalize()` or the time in UTC",
                who(key),
                key.template
            ),
        }
    }
}

/// The keys that one template can make.
struct Pattern {
    owner: &'static Declaration,
    template: &'static DeclaredTemplate,
    segments: Vec<Segment>,
}

/// The text between two `:`. Without a placeholder, all of it is the prefix.
#[derive(Default)]
struct Segment {
    prefix: String,
    suffix: String,
    has_placeholder: bool,
    is_integer: bool,
}

fn patterns(
    owners: &[&'static Declaration],
    templates: impl Fn(&Declaration) -> &'static [DeclaredTemplate],
) -> Vec<Pattern> {
    let of_owner = |&owner| {
        templates(owner).iter().map(move |template| Pattern {
            owner,
            template,
            segments: (template.text.split(':'))
                .map(|text| Segment::new(text, template.integers))
                .collect(),
        })
    };
    owners.iter().flat_map(of_owner).collect()
}

impl Pattern {
    /// Whether some key fits both.
    fn overlaps(&self, other: &Self) -> bool {
        let mut pairs = self.segments.iter().zip(&other.segments);
        self.segments.len() == other.segments.len() && pairs.all(|(a, b)| a.overlaps(b))
    }

    /// A batch and a single-key reader with one template share their entries on purpose.
    fn collides_with(&self, other: &Self) -> bool {
        let mut pairs = self.segments.iter().zip(&other.segments);
        let is_shared =
            self.owner.access != other.owner.access && pairs.all(|(a, b)| a.is_written_like(b));
        !std::ptr::eq(self.owner, other.owner) && !is_shared && self.overlaps(other)
    }
}

impl Segment {
    fn new(text: &str, integers: &[&str]) -> Self {
        match Template::parse(text) {
            Ok(Template { slots, tail }) if !slots.is_empty() => Self {
                prefix: slots[0].before.clone(),
                suffix: tail,
                has_placeholder: true,
                is_integer: integers.contains(&slots[0].name.as_str()),
            },
            _ => Self {
                prefix: text.to_owned(),
                ..Self::default()
            },
        }
    }

    fn is_written_like(&self, other: &Self) -> bool {
        (&self.prefix, &self.suffix, self.has_placeholder)
            == (&other.prefix, &other.suffix, other.has_placeholder)
    }

    fn overlaps(&self, other: &Self) -> bool {
        match (self.has_placeholder, other.has_placeholder) {
            (false, false) => self.prefix == other.prefix,
            (false, true) => other.overlaps(self),
            (true, false) => (other.prefix.strip_prefix(&self.prefix))
                .and_then(|rest| rest.strip_suffix(&self.suffix))
                .is_some_and(|value| !value.is_empty() && self.may_hold(value)),
            (true, true) => {
                // Where one has more literal text, the other's placeholder must be able to make it.
                let either_way = |extra: for<'a> fn(&'a Self, &Self) -> Option<&'a str>| {
                    extra(other, self).is_some_and(|text| self.may_hold(text))
                        || extra(self, other).is_some_and(|text| other.may_hold(text))
                };
                either_way(|long, short| long.prefix.strip_prefix(&short.prefix))
                    && either_way(|long, short| long.suffix.strip_suffix(&short.suffix))
            }
        }
    }

    fn may_hold(&self, text: &str) -> bool {
        !self.is_integer || text.bytes().all(|b| b.is_ascii_digit() || b == b'-')
    }
}
