//! Makes other people's text fit for a terminal, and keeps passwords off it.

use std::fmt::Write;

const HIDDEN: &str = "***";

/// Spells out whatever a terminal would obey instead of showing, except line breaks.
///
/// The spelling is JSON's, so a JSON text keeps its meaning.
pub fn inert(text: &str) -> String {
    spell_out(text, |letter| letter != '\n' && is_command(letter))
}

/// [`inert`] for one field of a line, which must not forge another line.
pub fn one_line(text: &str) -> String {
    spell_out(text, is_command)
}

fn is_command(letter: char) -> bool {
    let reorders = matches!(letter, '\u{061c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    letter.is_control() || reorders
}

fn spell_out(text: &str, must: impl Fn(char) -> bool) -> String {
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        if must(letter) {
            let _ = write!(safe, "\\u{:04x}", u32::from(letter));
        } else {
            safe.push(letter);
        }
    }
    safe
}

/// Hides the credentials of any URL that an error quotes, even of one too mangled to parse.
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
    fn escape_codes_are_spelled_out_and_json_keeps_its_meaning() {
        let hostile = "\x1b[2J\u{9b}1m\x07\r\u{202e}\x7fé";
        assert_eq!(
            inert(hostile),
            r"\u001b[2J\u009b1m\u0007\u000d\u202e\u007fé"
        );
        let json = inert(&serde_json::to_string(hostile).unwrap());
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), hostile);
        assert_eq!([inert("a\nb"), one_line("a\nb")], ["a\nb", r"a\u000ab"]);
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
