//! Makes text safe to print: escapes control characters and hides passwords.

use std::fmt::Write;

const HIDDEN: &str = "***";

/// Escapes the characters that a terminal would act on, except line feeds.
///
/// The escapes are JSON's, so a JSON text keeps its meaning.
pub fn escape_controls(text: &str) -> String {
    escape(text, |character| character != '\n' && is_control(character))
}

/// [`escape_controls`] that also escapes line feeds, so that a field cannot add a line.
pub fn one_line(text: &str) -> String {
    escape(text, is_control)
}

fn is_control(character: char) -> bool {
    let reorders = matches!(character, '\u{061c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    character.is_control() || reorders
}

fn escape(text: &str, needs_escape: impl Fn(char) -> bool) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if needs_escape(character) {
            let _ = write!(safe, "\\u{:04x}", u32::from(character));
        } else {
            safe.push(character);
        }
    }
    safe
}

/// Hides the credentials of any URL that an error quotes, even of one that cannot be parsed.
pub fn without_passwords(text: &str) -> String {
    let lines = text.split('\n');
    let lines = lines.map(|line| without_parameters(&without_login(line)));
    lines.collect::<Vec<_>>().join("\n")
}

fn without_login(line: &str) -> String {
    let login = line.split_once("://").and_then(|(scheme, rest)| {
        let (_, host) = rest
            .rsplit_once('@')
            .filter(|(login, _)| !login.starts_with([' ', ',']))?;
        Some(format!("{scheme}://{HIDDEN}@{host}"))
    });
    login.unwrap_or_else(|| line.to_owned())
}

fn without_parameters(line: &str) -> String {
    let mut pieces = line.split_inclusive('=');
    let mut safe = String::from(pieces.next().unwrap_or_default());
    let mut hiding = false;
    for piece in pieces {
        if safe.ends_with("password=") || safe.ends_with("pass=") {
            safe.push_str(HIDDEN);
            hiding = true;
        }
        let end = if hiding {
            piece.find(['&', ' ', '\''])
        } else {
            Some(0)
        };
        if let Some(end) = end {
            safe.push_str(&piece[end..]);
            hiding = false;
        }
    }
    safe
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_are_escaped_and_json_keeps_its_meaning() {
        let hostile = "\x1b[2J\u{9b}1m\x07\r\u{202e}\x7fé";
        assert_eq!(
            escape_controls(hostile),
            r"\u001b[2J\u009b1m\u0007\u000d\u202e\u007fé"
        );
        let json = escape_controls(&serde_json::to_string(hostile).unwrap());
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), hostile);
        assert_eq!(
            [escape_controls("a\nb"), one_line("a\nb")],
            ["a\nb", r"a\u000ab"]
        );
    }

    #[test]
    fn passwords_are_hidden_wherever_a_url_holds_them() {
        let cases = [
            ("'redis://:p@ss w/rd@host:1'", "'redis://***@host:1'"),
            (
                "pg://h/db?password=a=b&x=1 failed",
                "pg://h/db?password=***&x=1 failed",
            ),
            ("host=h password=secret", "host=h password=***"),
            ("use redis://host, a=b", "use redis://host, a=b"),
        ];
        for (text, expected) in cases {
            assert_eq!(without_passwords(text), expected);
        }
    }
}
