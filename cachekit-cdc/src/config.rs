//! The config file: which keys and tags each table's rows have.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use cachekit::KeyTemplate;
use serde::Deserialize;
use toml::Spanned;

use crate::rule::{Column, Rule, TableName, Template};
use crate::spelling::Spellings;

const MAX_FILE_BYTES: usize = 1 << 20;
const MAX_QUOTED_CHARS: usize = 100;

/// The tables to follow, read from TOML.
///
/// ```
/// # use cachekit_cdc::Config;
/// let config: Config = r#"
///     [[table]]
///     name = "products"
///     keys = ["product:{id}"]
///     tags = ["category:{category}"] # optional
///     version = "version"            # optional
/// "#
/// .parse()?;
///
/// let mistake = "[[table]]\nname = 'products'\nkey = []".parse::<Config>().unwrap_err();
/// assert_eq!(mistake.line(), Some(3));
/// # Ok::<(), cachekit_cdc::ConfigError>(())
/// ```
#[derive(Debug)]
pub struct Config {
    name: Option<String>,
    pub(crate) rules: Vec<Rule>,
}

impl Config {
    /// Reads the file at `path`.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let mut text = String::new();
        File::open(path)
            .and_then(|file| {
                file.take(MAX_FILE_BYTES as u64 + 1)
                    .read_to_string(&mut text)
            })
            .map_err(ConfigError::whole)
            .and_then(|_| text.parse())
            .map_err(|error| ConfigError {
                file: Some(path.display().to_string()),
                ..error
            })
    }

    /// The top-level `name`, which tells apart the caches that follow one database.
    ///
    /// Without one, the cache's namespace is the name.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }
}

impl FromStr for Config {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        if text.len() > MAX_FILE_BYTES {
            return Err(ConfigError::whole("the config is larger than 1 MiB"));
        }
        let lines = Lines::of(text);
        let file: FileSyntax = toml::from_str(text).map_err(|error| {
            let line = error.span().map(|span| lines.at(span.start));
            let mut message = error.message().trim_end().to_owned();
            // Escaped, so that a character that looks like a space can be seen.
            if let Some(source) = line.and_then(|line| text.lines().nth(line - 1)) {
                let start: String = source.chars().take(MAX_QUOTED_CHARS).collect();
                message += &format!(", in {start:?}");
            }
            ConfigError {
                line,
                ..ConfigError::whole(message)
            }
        })?;
        if file.table.is_empty() {
            return Err(ConfigError::whole(
                "there is no [[table]] section, so there is nothing to follow",
            ));
        }
        let rules = file.table.iter().map(|table| table.rule(&lines));
        Ok(Self {
            rules: rules.collect::<Result<_, _>>()?,
            name: file.name,
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FileSyntax {
    name: Option<String>,
    #[serde(default, deserialize_with = "sections")]
    table: Vec<TableSyntax>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TableSyntax {
    name: Spanned<String>,
    #[serde(default)]
    keys: Vec<Spanned<String>>,
    #[serde(default)]
    tags: Vec<Spanned<String>>,
    version: Option<Spanned<String>>,
    #[serde(default)]
    spellings: BTreeMap<Spanned<String>, toml::Value>,
}

/// A list of tables, whose error for `[table]` names the fix.
fn sections<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Vec<TableSyntax>, D::Error> {
    struct Sections;

    impl<'de> serde::de::Visitor<'de> for Sections {
        type Value = Vec<TableSyntax>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("[[table]], in double brackets")
        }

        fn visit_seq<A: serde::de::SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
            Vec::deserialize(serde::de::value::SeqAccessDeserializer::new(list))
        }
    }

    input.deserialize_seq(Sections)
}

impl TableSyntax {
    fn rule(&self, lines: &Lines) -> Result<Rule, ConfigError> {
        let name = self.name.get_ref();
        let Some(table) = TableName::parse(name) else {
            let message =
                format!("{name:?} is not a table's name: write `table` or `schema.table`");
            return Err(lines.error_at(&self.name, message));
        };
        if self.keys.is_empty() && self.tags.is_empty() {
            let message = format!("table {name:?} has no `keys` and no `tags` to evict");
            return Err(lines.error_at(&self.name, message));
        }
        let mut columns = Vec::new();
        let mut templates = |texts: &[Spanned<String>]| -> Result<Vec<_>, _> {
            let each = texts.iter();
            each.map(|text| template(text, &mut columns, lines))
                .collect()
        };
        let (keys, tags) = (templates(&self.keys)?, templates(&self.tags)?);
        for (name, value) in &self.spellings {
            let is_named = |column: &&mut Column| column.name == *name.get_ref();
            let Some(column) = columns.iter_mut().find(is_named) else {
                let message = format!("no template of this table uses {:?}", name.get_ref());
                return Err(lines.error_at(name, message));
            };
            let expected = "spellings are \"stored\", \"lowercase\", \"uppercase\", or stored \
                values with their text in a key, such as { instock = \"InStock\" }";
            column.spellings =
                spellings(value).ok_or_else(|| lines.error_at(name, expected.into()))?;
        }
        Ok(Rule {
            table,
            line: lines.line_of(&self.name),
            columns,
            keys,
            tags,
            version: (self.version.as_ref())
                .map(|version| Column::new(version.get_ref(), lines.line_of(version))),
        })
    }
}

fn spellings(value: &toml::Value) -> Option<Spellings> {
    match value.as_str() {
        Some("stored") => Some(Spellings::Stored),
        Some("lowercase") => Some(Spellings::Lowercase),
        Some("uppercase") => Some(Spellings::Uppercase),
        _ => value.clone().try_into().ok().map(Spellings::Usual),
    }
}

/// Parses one template, and adds the columns that it names to `known`.
fn template(
    text: &Spanned<String>,
    known: &mut Vec<Column>,
    lines: &Lines,
) -> Result<Template, ConfigError> {
    let source = text.get_ref();
    // A column may have any name, and a placeholder only one that Rust allows.
    let (mut plain, mut columns) = (String::new(), Vec::new());
    for piece in source.split_inclusive('}') {
        let Some((before, name)) = piece.strip_suffix('}').and_then(|p| p.split_once('{')) else {
            plain += piece;
            continue;
        };
        let name = name.strip_prefix("r#").unwrap_or(name);
        let placeholder = name.replace(|c: char| !c.is_alphanumeric() && c != '{', "_");
        plain += &format!("{before}{{{placeholder}}}");
        let found = known.iter().position(|column| column.name == name);
        columns.push(found.unwrap_or_else(|| {
            known.push(Column::new(name, lines.line_of(text)));
            known.len() - 1
        }));
    }
    let parsed = KeyTemplate::parse(&plain)
        .map_err(|error| lines.error_at(text, format!("in {source:?}: {error}")))?;
    Ok(Template {
        columns,
        text: source.clone(),
        parsed,
    })
}

/// The offset of each line break.
struct Lines(Vec<usize>);

impl Lines {
    fn of(text: &str) -> Self {
        Self(text.match_indices('\n').map(|(at, _)| at).collect())
    }

    fn at(&self, offset: usize) -> usize {
        1 + self.0.partition_point(|&end| end < offset)
    }

    fn line_of<T>(&self, value: &Spanned<T>) -> usize {
        self.at(value.span().start)
    }

    fn error_at<T>(&self, value: &Spanned<T>, message: String) -> ConfigError {
        ConfigError {
            line: Some(self.line_of(value)),
            ..ConfigError::whole(message)
        }
    }
}

/// A mistake in a [`Config`], or a file that cannot be read.
#[derive(Clone, Debug)]
pub struct ConfigError {
    file: Option<String>,
    line: Option<usize>,
    message: String,
}

impl ConfigError {
    fn whole(message: impl ToString) -> Self {
        Self {
            file: None,
            line: None,
            message: message.to_string(),
        }
    }

    /// The line of the mistake, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.line
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{file}, line {line}: ")?,
            (Some(file), None) => write!(f, "{file}: ")?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (None, None) => {}
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for ConfigError {}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str = "[[table]]\nname = 'products'\nkeys = ['product:{id}']\n";

    #[test]
    fn each_mistake_is_named_with_its_line() {
        let cases = [
            ("tag = ['x']", 4, "unknown field `tag`"),
            ("tags = 'x'", 4, "expected a sequence"),
            ("tags = [\n'a',\n'b:{id',\n]", 6, "b:{id"),
            ("version = 3", 4, "expected a string"),
            ("keys = []", 4, "duplicate key"),
            ("\n[[table]]\nname = 'users'", 6, "no `keys` and no `tags`"),
            ("[[table]]\nkeys = ['a']", 4, "missing field `name`"),
            ("[[table]]\nname = 'a.b.c'", 5, "not a table's name"),
            (
                "spellings.sku = 'stored'",
                4,
                "no template of this table uses",
            ),
            ("[table.spellings]\nid = 'upper'", 5, "\"uppercase\""),
            ("[table.spellings.id]\na = 1", 4, "instock = "),
            ("tags = ['a:{}']", 4, "not a placeholder"),
            ("tags = ['{a b}{c}']", 4, "share a segment"),
            ("tags\u{a0}= []", 4, r"tags\u{a0}= []"),
            ("```", 4, "in \"```\""),
            ("[[tables]]", 4, "unknown field `tables`"),
        ];
        for (addition, line, words) in cases {
            let error = format!("{GOOD}{addition}").parse::<Config>().unwrap_err();
            assert_eq!(error.line(), Some(line), "{error}");
            assert!(error.to_string().contains(words), "{error}");
        }
    }

    #[test]
    fn single_brackets_and_an_empty_file_name_the_fix() {
        for text in ["[table]\nname = 'products'", "# nothing"] {
            let error = text.parse::<Config>().unwrap_err();
            assert!(error.to_string().contains("[[table]]"), "{error}");
        }
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let saved = format!("\u{feff}{}", GOOD.replace('\n', "\r\n"));
        let rule = &saved.parse::<Config>().unwrap().rules[0];
        assert_eq!((rule.table.name.as_str(), rule.line), ("products", 2));
        assert_eq!(rule.keys[0].text, "product:{id}");
    }
}
