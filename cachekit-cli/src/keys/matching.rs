//! Whether a template makes a key.

/// A placeholder's text never holds a `:`, so the two are compared segment by segment.
pub fn makes(template: &str, key: &str) -> bool {
    // A long key is cut short, and ends with `#` and a hash.
    let (kept, is_cut) = key
        .split_once('#')
        .map_or((key, false), |(kept, _)| (kept, true));
    let (mut patterns, mut segments) = (template.split(':'), kept.split(':').peekable());
    while let Some(segment) = segments.next() {
        let Some(pattern) = patterns.next() else {
            return false;
        };
        let (before, after) = match pattern.split_once('{') {
            Some((before, rest)) => (before, rest.split_once('}').map(|(_, after)| after)),
            None => (pattern, None),
        };
        let rest = segment.strip_prefix(before);
        if is_cut && segments.peek().is_none() {
            return before.starts_with(segment) || (rest.is_some() && after.is_some());
        }
        let is_made = rest.is_some_and(|rest| match after {
            Some(after) => rest.len() > after.len() && rest.ends_with(after),
            None => rest.is_empty(),
        });
        if !is_made {
            return false;
        }
    }
    patterns.next().is_none()
}

#[cfg(test)]
mod tests {
    use super::makes;

    #[test]
    fn a_template_makes_only_its_own_keys() {
        for (template, key, expected) in [
            ("user:{id}", "user:7", true),
            ("user:{id}", "user:7:posts", false),
            ("user:{id}:posts", "user:7", false),
            ("user:{id}", "users:7", false),
            ("page-{n}.html", "page-2.html", true),
            ("page-{n}.html", "page-.html", false),
            ("search:{text}:page:{n}", "search:long#0a", true),
            ("search:{text}:page:{n}", "search:long:pa#0a", true),
            ("search:{text}:page:{n}", "search:long:co#0a", false),
        ] {
            assert_eq!(makes(template, key), expected, "{template} {key}");
        }
    }
}
