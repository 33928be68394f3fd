//! Tells apart the instances of a generic function: `Crud::<Users>::get` and `Crud::<Orders>::get`.
//!
//! An attribute cannot see the `impl` or trait around its function. The name of a closure's type in
//! that function does, as in `shop::Crud<shop::Users>::get::{{closure}}`.

use std::any::{TypeId, type_name};
use std::hash::BuildHasher;
use std::sync::OnceLock;

use foldhash::fast::FixedState;
use xxhash_rust::xxh3::xxh3_64;

/// The owner of each instance of one function, which all share its `static`s.
///
/// It is a tree that only grows, so reading it takes no lock and writes nothing.
#[derive(Default)]
pub struct Owners(OnceLock<Box<Instance>>);

struct Instance {
    closure: TypeId,
    owner: u64,
    others: [Owners; 4],
}

impl Owners {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// The owner of the instance that the closure is in. `counted` says, for each of the function's
    /// own type and const parameters, whether it is part of the owner.
    #[inline]
    pub fn of<Closure>(&self, _: Closure, counted: &[bool]) -> u64 {
        let closure = typeid::of::<Closure>();
        match self.0.get() {
            Some(first) if first.closure == closure => first.owner,
            _ => self.find_or_add(closure, type_name::<Closure>(), counted),
        }
    }

    fn find_or_add(&self, closure: TypeId, name: &str, counted: &[bool]) -> u64 {
        let (mut node, mut path) = (self, FixedState::default().hash_one(closure));
        loop {
            let instance = node.0.get_or_init(|| {
                Box::new(Instance {
                    closure,
                    owner: owner(name, counted),
                    others: Default::default(),
                })
            });
            if instance.closure == closure {
                return instance.owner;
            }
            node = &instance.others[(path % 4) as usize];
            path /= 4;
        }
    }
}

/// A hash of `Self` and of the type arguments in a closure's name, or 0 if there are none.
///
/// It leaves out the function's and the trait's names, so that a type's readers and writers agree.
fn owner(closure: &str, counted: &[bool]) -> u64 {
    let mut path = split(closure, "::");
    while path.pop_if(|last| last.starts_with('{')).is_some() {}
    let own = type_arguments(path.pop().unwrap_or_default());
    let parent = path.join("::");
    let (self_type, trait_) = self_and_trait(&parent);
    let has_self = trait_.is_some() || !type_arguments(self_type).is_empty();

    let mut parts = Vec::from_iter(has_self.then_some(self_type));
    parts.extend(type_arguments(trait_.unwrap_or_default()));
    // A `#[cfg]` can remove a parameter, and then the places in `counted` are not to be trusted.
    let counts = |place: usize| own.len() != counted.len() || counted[place];
    parts.extend((0..own.len()).filter(|&at| counts(at)).map(|at| own[at]));
    match parts.is_empty() {
        true => 0,
        false => xxh3_64(parts.join(";").as_bytes()).max(1),
    }
}

/// Reads the path before a function's name. `Self` is empty where it cannot be generic.
fn self_and_trait(parent: &str) -> (&str, Option<&str>) {
    let last = split(parent, "::").pop().unwrap_or_default();
    let Some(inside) = last.strip_prefix('<').and_then(|l| l.strip_suffix('>')) else {
        return (if last.contains('<') { parent } else { "" }, None);
    };
    match inside.strip_prefix("impl ") {
        Some(header) => match split_once(header, " for ") {
            Some((trait_, self_type)) => (self_type, Some(trait_)),
            None => (header, None),
        },
        None => match split_once(inside, " as ") {
            Some((self_type, trait_)) => (self_type, Some(trait_)),
            None => (inside, None),
        },
    }
}

/// What is between a name's angle brackets, without the lifetimes.
fn type_arguments(name: &str) -> Vec<&str> {
    let list = name.split_once('<').and_then(|(_, l)| l.rsplit_once('>'));
    let mut arguments = list.map_or_else(Vec::new, |(list, _)| split(list, ", "));
    arguments.retain(|argument| !argument.starts_with('\'') || argument.ends_with('\''));
    arguments
}

fn split<'a>(mut text: &'a str, separator: &str) -> Vec<&'a str> {
    let mut parts = Vec::new();
    while let Some((part, rest)) = split_once(text, separator) {
        parts.push(part);
        text = rest;
    }
    parts.push(text);
    parts
}

/// Splits at the first `separator` that is outside all brackets.
fn split_once<'a>(text: &'a str, separator: &str) -> Option<(&'a str, &'a str)> {
    let mut depth = 0;
    for (place, c) in text.char_indices() {
        let (before, rest) = text.split_at(place);
        if let Some(after) = rest.strip_prefix(separator).filter(|_| depth == 0) {
            return Some((before, after));
        }
        match c {
            // A `char` as a const argument, and the arrow of a function type.
            _ if before.ends_with('\'') && rest[c.len_utf8()..].starts_with('\'') => {}
            '>' if before.ends_with('-') => {}
            '<' | '(' | '[' => depth += 1,
            '>' | ')' | ']' => depth -= 1,
            _ => {}
        }
    }
    None
}
