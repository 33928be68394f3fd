//! The key check, on one sound module and one with mistakes.

#![expect(dead_code, reason = "the check reads attributes, and calls nothing")]

use cachekit::{KeyCheck, KeyProblem};

macro_rules! functions {
    ($(#[$attribute:meta] $name:ident($($arguments:tt)*) $(-> $output:ty)?;)*) => {$(
        #[$attribute]
        async fn $name($($arguments)*) $(-> $output)? {
            Default::default()
        }
    )*};
}

mod sound {
    use cachekit::{cached, evicts, key, puts};

    functions! {
        #[cached(key = "product:{id}", tags = ["category:{id}"])] find(id: i64);
        #[cached(for n in _ids, key = "product:{n}")] many(_ids: &[i64]) -> std::collections::HashMap<i64, ()>;
        #[cached(key = "product:{id}:name")] name(id: i64);
        #[cached(key = "user:{id}")] user(id: u32);
        #[cached(key = "user:me")] me();
        #[cached(key = "user:x{name}")] by_name(name: &str);
        #[cached(key = key!("page:{n}"))] page(n: u8);
        #[evicts(key = "product:{other}", tags = ["category:7"])] update(other: &str);
        #[puts(key = "page:1")] first_page();
    }
}

mod mistaken {
    use cachekit::{cached, evicts};

    functions! {
        #[cached(key = "user:{name}")] by_name(name: &str);
        #[cached(key = "user:me")] me();
        #[cached(key = "order:{id}")] order(id: i64);
        #[cached(key = "order:{number}")] total(number: i64);
        #[evicts(key = "users:{name}", key = "order:{name}", tags = ["user:{name}"])] rename(name: &str);
    }
}

mod spellings {
    use std::collections::HashMap;

    use cachekit::{cached, evicts, key};
    use chrono::{DateTime, FixedOffset, Utc};
    use rust_decimal::Decimal;

    functions! {
        #[cached(key = "plain:{price}")] plain(price: Decimal);
        #[evicts(key = key!("plain:{limit}"))] in_macro(limit: Option<&Decimal>);
        #[cached(for price in _prices, key = "each:{price}")] each(_prices: &[Decimal]) -> HashMap<Decimal, ()>;
        #[cached(key = "since:{id}", tags = ["at:{time}"], skip(time))] since(id: u8, time: DateTime<FixedOffset>);
        #[cached(key = "utc:{time}")] utc(time: DateTime<Utc>);
        #[cached(key = key!("normal:{price}", price = price.normalize()), skip(price))] normal(price: Decimal);
    }
}

mod dependent {
    use cachekit::{cached, depends_on, depends_on_tag, evicts, key};

    #[cached(key = "feed", tags = [|id| "author:{id}", |id| [key!("autor:{id}")]])]
    async fn feed() -> u8 {
        depends_on(key!("user:{id}", id = 1));
        cachekit::depends_on_tag(cachekit::key!("articles"));
        helper(1);
        1
    }

    #[rustfmt::skip]
    fn helper(id: u8) {
        let _ = "é"; depends_on(key!("feed"));
        depends_on(
            key!(
                "follows:{id}"
            ),
        );
        depends_on(key!("usr:{id}"));
        depends_on_tag(key!("user:{id}"));
        let _ = key!("unread:{id}");
    }

    functions! {
        #[evicts(key = "user:{id}", key = "follows:{id}", key = "unread:{id}")] rename(id: u8);
        #[evicts(tags = ["articles", |id| "author:{id}"])] publish() -> u8;
    }
}

fn within(module: &str) -> KeyCheck {
    KeyCheck::new().within(&format!("{}::{module}", module_path!()))
}

fn summary(check: &KeyCheck) -> Vec<String> {
    let summarise = |problem| match problem {
        KeyProblem::UnreadKey(key) => format!("key {}", key.template),
        KeyProblem::UnreadTag(tag) => format!("tag {}", tag.template),
        KeyProblem::UnknownKey(key) => format!("needs key {}", key.template),
        KeyProblem::UnknownTag(tag) => format!("needs tag {}", tag.template),
        KeyProblem::Collision(one, other) => format!("{} and {}", one.template, other.template),
        other => panic!("{other}"),
    };
    check.problems().into_iter().map(summarise).collect()
}

#[test]
fn shared_batches_and_integer_ids_beside_words_are_no_problem() {
    within("sound").assert_ok();
}

#[test]
fn typos_and_collisions_are_listed() {
    assert_eq!(
        summary(&within("mistaken")),
        [
            "key users:{name}",
            "tag user:{name}",
            "user:{name} and user:me",
            "order:{id} and order:{number}"
        ]
    );
}

#[test]
fn dependencies_count_as_read_and_those_that_match_nothing_are_listed() {
    let check = within("dependent");
    assert_eq!(
        summary(&check),
        [
            "key unread:{id}",
            "needs key usr:{id}",
            "needs tag user:{id}",
            "needs tag autor:{id}"
        ]
    );
    let mut lines = include_str!("check.rs").lines();
    let line = 1 + lines.position(|line| line.contains("usr:")).unwrap();
    assert_eq!(
        check.problems()[1].to_string(),
        format!(
            "`macros::check::dependent` (tests/macros/check.rs:{line}) depends on the key \
             \"usr:{{id}}\", which no writer evicts and no reader caches"
        )
    );
}

#[test]
fn placeholders_whose_equal_values_make_different_keys_are_listed() {
    let problems = within("spellings").problems();
    let messages: Vec<_> = problems.iter().map(KeyProblem::to_string).collect();
    let templates = [
        "each:{price}",
        "plain:{limit}",
        "plain:{price}",
        "at:{time}",
    ];
    assert_eq!(messages.len(), templates.len(), "{messages:#?}");
    for (message, template) in messages.iter().zip(templates) {
        assert!(message.contains(template), "{message}");
        assert!(message.contains("normalize()"), "{message}");
    }
}

#[test]
fn an_ignored_template_is_not_reported() {
    let check = within("mistaken")
        .ignore("user:{name}")
        .ignore("order:{id}");
    assert_eq!(summary(&check), ["key users:{name}"]);
}

#[test]
#[should_panic(expected = "`macros::check::mistaken::rename` (tests/macros/check.rs:")]
fn a_failure_names_the_function_and_its_place() {
    within("mistaken").assert_ok();
}
