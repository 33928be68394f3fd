//! The bytes of keys: pinned, readable, and different for different arguments.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use cachekit::{Key, KeyTemplate, cached, evicts, key};
use fastrand::Rng;
use rust_decimal::Decimal;
use serde::Serialize;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::support::{isolated, run, warnings};

fn text(value: impl Serialize) -> String {
    key!("{value}").to_string()
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
enum Filter {
    Any,
    Name(String),
    Between(i8, i8),
    Near {
        place: String,
        within: Option<Option<u8>>,
    },
    All(Vec<Filter>),
    By(BTreeMap<String, Filter>),
    Flag(bool, ()),
}

#[test]
fn the_bytes_of_each_kind_of_value_are_pinned() {
    #[derive(Serialize)]
    struct Page {
        size: u8,
        after: Option<&'static str>,
    }
    #[derive(Serialize)]
    struct Marker;

    for (actual, expected) in [
        (text(-42), "-42"),
        (text(u128::MAX), "340282366920938463463374607431768211455"),
        (text(true), "true"),
        (text(1.5), "1.5"),
        (text(2.0_f32), "2.0"),
        (text(f64::NAN), "NaN"),
        (
            text("Ada.L+1@example.com/a_b-c"),
            "Ada.L+1@example.com/a_b-c",
        ),
        (
            text("a:b {c} #% \u{e9}\n"),
            "a%3Ab%20%7Bc%7D%20%23%25%20%C3%A9%0A",
        ),
        (text(""), "''"),
        (text(None::<u8>), "~"),
        (text(Some(None::<u8>)), "~~"),
        (text(()), "!"),
        (text(Marker), "!Marker"),
        (text((1, "a", [true])), "[1,'a',[true]]"),
        (
            text(Page {
                size: 20,
                after: Some("x"),
            }),
            "(after='x',size=20)",
        ),
        (
            text(HashMap::from([("b", 2), ("a", 1), ("c", 3)])),
            "('a'=1,'b'=2,'c'=3)",
        ),
        (text(BTreeSet::from([10, 9])), "[9,10]"),
        (text(Filter::Any), "Any"),
        (text(Filter::Name("x".into())), "Name('x')"),
        (text(Filter::Between(1, 2)), "Between[1,2]"),
        (
            text(Filter::Near {
                place: "Oslo".into(),
                within: None,
            }),
            "Near(place='Oslo',within=~)",
        ),
        (
            text(chrono::DateTime::UNIX_EPOCH),
            "1970-01-01T00%3A00%3A00Z",
        ),
    ] {
        assert_eq!(actual, expected);
        assert_eq!(Key::parse(expected).unwrap().as_str(), expected);
    }
}

#[test]
fn a_long_key_keeps_its_start_and_ends_in_sha_256() {
    assert_eq!(text("a".repeat(108)), "a".repeat(108));
    // The first 48 digits of `printf 'a%.0s' {1..109} | sha256sum`.
    let hash = "389F29F2DFA9409EE9176EC6565D8A96839516B16973461F";
    assert_eq!(text("a".repeat(109)), format!("{}#{hash}", "a".repeat(59)));
    assert_eq!(size_of::<Key>(), 16 + 112);
}

#[test]
fn the_ways_to_write_one_id_make_one_key() {
    #[derive(Serialize)]
    struct Id(u16);

    for same in [
        text(42_i32),
        text(42_i64),
        text(Id(42)),
        text(Some(42)),
        text("42"),
        text(Box::new(&42)),
    ] {
        assert_eq!(same, "42");
    }
    let uuid = Uuid::from_u128(0x0123_4567_89ab_cdef_0123_4567_89ab_cdef);
    assert_eq!(text(uuid), "01234567-89ab-cdef-0123-456789abcdef");
    assert_eq!(text(uuid), text(uuid.to_string()));
    assert_eq!(text(bytes_of(&[1, 2])), text(vec![1_u8, 2]));
}

fn bytes_of(bytes: &[u8]) -> impl Serialize {
    std::ffi::CString::new(bytes).unwrap()
}

#[test]
fn key_takes_fields_constants_and_named_values() {
    struct Request {
        pair: (u8, u8),
    }
    const REGION: &str = "eu";
    let (request, a, b) = (Request { pair: (1, 2) }, 3, 4);

    let key = key!("{REGION}:v{request.pair.1}x:{a}:{b}", a = b, b = a + 10);
    assert_eq!(key.as_str(), "eu:v2x:4:13");
    assert_eq!(key.template(), "{REGION}:v{request.pair.1}x:{a}:{b}");
}

#[test]
fn a_run_time_template_makes_the_same_bytes() {
    let template = KeyTemplate::parse("shop:{tenant}:p{id}").unwrap();
    assert!(template.placeholders().eq(["tenant", "id"]));
    assert_eq!(
        template.render(&[json!("a:b"), json!(7)]),
        key!("shop:{tenant}:p{id}", tenant = "a:b", id = 7)
    );
    assert!(!template.render(&[1]).is_usable());
    assert!(KeyTemplate::parse("{a}{b}").is_err());
}

#[test]
fn a_text_that_no_key_has_does_not_parse() {
    let unusable = text(HashSet::from([1]));
    for wrong in [
        "",
        "a b",
        "a:",
        ":a",
        "#a",
        "a#b",
        "%41",
        "%3a",
        "%3",
        "{a}",
        "\u{e9}",
        "\u{1b}",
        &"a".repeat(109),
        &unusable,
    ] {
        let error = Key::parse(wrong).unwrap_err().to_string();
        assert!(!error.contains(char::is_control), "{error}");
    }
}

fn word(rng: &mut Rng) -> String {
    const PIECES: [&str; 20] = [
        "a",
        "1",
        ":",
        "'",
        ",",
        "=",
        "(",
        ")",
        "[",
        "]",
        "~",
        "!",
        "%",
        "%3A",
        "#",
        "{",
        "}",
        "Any",
        "\u{e9}",
        "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa",
    ];
    several(rng, |rng| PIECES[rng.usize(..PIECES.len())])
}

fn several<T, C: FromIterator<T>>(rng: &mut Rng, mut one: impl FnMut(&mut Rng) -> T) -> C {
    (0..rng.usize(..3)).map(|_| one(rng)).collect()
}

fn filter(rng: &mut Rng) -> Filter {
    match rng.u8(..7) {
        0 => Filter::Any,
        1 => Filter::Name(word(rng)),
        2 => Filter::Between(rng.i8(-1..12), rng.i8(-1..12)),
        3 => Filter::Near {
            place: word(rng),
            within: [None, Some(None), Some(Some(1))][rng.usize(..3)],
        },
        4 => Filter::All(several(rng, filter)),
        5 => Filter::By(several(rng, |rng| (word(rng), filter(rng)))),
        _ => Filter::Flag(rng.bool(), ()),
    }
}

fn json(rng: &mut Rng) -> Value {
    match rng.u8(..8) {
        0 => Value::Null,
        1 => rng.bool().into(),
        2 => rng.u8(..2).into(),
        3 => f64::from(rng.u8(..2)).into(),
        4 => ["1", "1.0", "true", "null"][rng.usize(..4)].into(),
        5 => word(rng).into(),
        6 => Value::Array(several(rng, json)),
        _ => Value::Object(several(rng, |rng| (word(rng), json(rng)))),
    }
}

/// Draws many inputs from a small space, and checks that only equal ones share a key.
fn assert_injective<T: PartialEq + std::fmt::Debug>(
    draw: impl Fn(&mut Rng) -> T,
    key: impl Fn(&T) -> Key,
) {
    let (mut rng, mut seen) = (Rng::with_seed(7), HashMap::new());
    for _ in 0..20_000 {
        let input = draw(&mut rng);
        let key = key(&input);
        assert_eq!(Key::parse(key.as_str()).as_ref(), Ok(&key));
        assert!(!key.as_str().contains(['{', '}']), "{key} has a hash tag");
        if let Some(earlier) = seen.get(&key) {
            assert_eq!(*earlier, input, "both make {key}");
        }
        seen.insert(key, input);
    }
    assert!(seen.len() > 2_000, "only {} inputs differed", seen.len());
    assert!(
        seen.keys().any(|key| key.as_str().contains('#')),
        "none was long"
    );
}

#[test]
fn no_text_forges_a_separator_or_another_key() {
    assert_injective(
        |rng| (word(rng), rng.bool().then(|| word(rng))),
        |(a, b)| match b {
            Some(b) => key!("k:{a}:{b}"),
            None => key!("k:{a}"),
        },
    );
}

#[test]
fn different_enums_options_lists_and_maps_make_different_keys() {
    assert_injective(|rng| (filter(rng), filter(rng)), |(a, b)| key!("k:{a}:{b}"));
}

#[test]
fn different_json_documents_make_different_keys() {
    assert_injective(|rng| [json(rng)], |document| key!("k:{document}"));
}

#[test]
fn equal_hash_maps_make_one_key_however_large() {
    for size in [2, 10, 1_000] {
        let map = || {
            (0..size)
                .map(|n| (n, HashMap::from([(n, 1), (n + 1, 2)])))
                .collect::<HashMap<_, _>>()
        };
        assert_eq!(text(map()), text(map()));
    }
}

#[test]
fn arguments_past_the_limits_make_no_key() {
    let nested = |depth| (0..depth).fold(json!(1), |inner, _| json!([inner]));
    let is_usable = |value: &Value| key!("k:{value}").is_usable();
    assert!(is_usable(&nested(128)));
    assert!(!is_usable(&nested(129)));
    assert!(is_usable(&json!("a".repeat(1 << 20))));
    assert!(!is_usable(&json!("a".repeat(16 << 20))));
}

#[tokio::test]
async fn a_call_whose_key_cannot_be_built_goes_around_the_cache() {
    #[cached(key = "sets:{sets}")]
    async fn read(sets: Vec<HashSet<u8>>) -> u32 {
        run()
    }
    #[evicts(key = "sets:{sets}")]
    async fn write(sets: Vec<HashSet<u8>>) -> u32 {
        run()
    }

    isolated(async {
        assert_eq!(read(vec![[1].into()]).await, 1);
        assert_eq!(read(vec![[2].into()]).await, 2);
        assert_eq!(write(vec![[2].into()]).await, 3);
    })
    .await;
}

#[tokio::test]
async fn the_default_key_is_the_path_and_the_data_arguments() {
    #[cached(skip(_attempt))]
    async fn nested(id: u8, _attempt: u8) -> u32 {
        run()
    }

    isolated(async {
        let cache = cachekit::Cache::installed();
        let recording = cache.record();
        assert_eq!(
            (free(&cache, 1, "a").await, free(&cache, 1, "a").await),
            (1, 1)
        );
        assert_eq!(recording.loads(), ["macros::keys::free:1:a"]);
        assert_eq!((nested(1, 1).await, nested(1, 2).await), (2, 2));
    })
    .await;
}

#[cached]
async fn free(_handle: &cachekit::Cache, id: u8, name: &str) -> u32 {
    run()
}

#[tokio::test]
async fn functions_of_one_name_in_one_module_have_different_default_keys() {
    struct Of<T>(T);

    impl<T> Of<T> {
        #[cached]
        async fn free(id: u8, name: &str) -> u32 {
            run()
        }
    }

    isolated(async {
        for _ in 0..2 {
            assert_eq!(free(&cachekit::Cache::installed(), 1, "a").await, 1);
            assert_eq!(Of::<u8>::free(1, "a").await, 2);
            assert_eq!(Of::<i8>::free(1, "a").await, 3);
        }
    })
    .await;
}

#[tokio::test]
async fn a_decimal_keeps_its_text_and_trailing_zeros_are_warned_of_once() {
    #[derive(Serialize)]
    struct Query {
        limit: Option<Decimal>,
        note: &'static str,
    }
    let log = warnings(async {
        let (price, whole) = (Decimal::new(150, 2), Decimal::new(150, 0));
        let [padded, normal] = [price, price.normalize()].map(|limit| Query {
            limit: Some(limit),
            note: "1.50",
        });
        for _ in 0..2 {
            assert_eq!(key!("direct:{price}").as_str(), "direct:1.50");
            assert_eq!(key!("field:{padded.limit}").as_str(), "field:1.50");
            assert!(key!("inside:{padded}").is_usable());
            assert!(key!("sound:{normal}:{whole}").is_usable());
        }
    })
    .await;
    assert_eq!(log.lines().count(), 3, "{log}");
    for (line, template) in log.lines().zip(["direct:", "field:", "inside:"]) {
        assert!(
            line.contains(template) && line.contains("normalize()"),
            "{line}"
        );
    }
}
