//! The values and keys that the cases use.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A value that can be made from an id, as a stand-in for a query that takes no time.
pub trait Made: cachekit::Value {
    fn make(id: u64) -> Self;
}

/// 16 bytes.
impl Made for (u64, f64) {
    fn make(id: u64) -> Self {
        (id | 1 << 40, id as f64)
    }
}

/// About 200 bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Product {
    pub id: u64,
    pub name: String,
    pub description: String,
    pub cents: i64,
    pub in_stock: bool,
    pub version: i64,
}

impl Made for Product {
    fn make(id: u64) -> Self {
        Self {
            id,
            name: format!("Stainless kettle no. {id}"),
            description: "Boils 1.7 litres in under three minutes, and switches itself off. \
                          The handle stays cool and the filter comes out."
                .into(),
            cents: 2_999,
            in_stock: true,
            version: 7,
        }
    }
}

/// About 16 KB of nested structs, enums and maps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    id: Uuid,
    lines: Vec<Line>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Line {
    product: Product,
    quantity: u32,
    delivery: Delivery,
    options: BTreeMap<String, Option<u32>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Delivery {
    Pickup,
    Post { days: u8 },
}

impl Made for Order {
    fn make(id: u64) -> Self {
        let line = |n: u64| Line {
            product: Product::make(id + n),
            quantity: n as u32,
            delivery: [Delivery::Pickup, Delivery::Post { days: 3 }][n as usize % 2].clone(),
            options: [("size".into(), Some(2)), ("wrap".into(), None)].into(),
        };
        Self {
            id: Id::from_number(id),
            lines: (0..60).map(line).collect(),
        }
    }
}

/// One string of 16 KB.
impl Made for String {
    fn make(id: u64) -> Self {
        let row = |n: u64| format!("<li>{:07}</li>", (id + n) * 7919 % 9_999_991);
        (0..1024).map(row).collect()
    }
}

/// A list of about 1 MB.
impl Made for Vec<Product> {
    fn make(id: u64) -> Self {
        (id..id + 5_000).map(Product::make).collect()
    }
}

/// A list of 10,000 numbers, about 50 KB.
impl Made for Vec<u32> {
    fn make(id: u64) -> Self {
        (0..10_000)
            .map(|n| (id as u32 + n).wrapping_mul(2_654_435_761))
            .collect()
    }
}

/// A key type, made from a number.
pub trait Id {
    fn from_number(number: u64) -> Self;
    fn number(&self) -> u64;
}

impl Id for u64 {
    fn from_number(number: u64) -> Self {
        number
    }

    fn number(&self) -> u64 {
        *self
    }
}

impl Id for Uuid {
    fn from_number(number: u64) -> Self {
        Self::from_u64_pair(number.wrapping_mul(0x9E37_79B9_7F4A_7C15), number)
    }

    fn number(&self) -> u64 {
        self.as_u64_pair().1
    }
}

impl Id for String {
    fn from_number(number: u64) -> Self {
        format!("customer.{number}@example.com")
    }

    fn number(&self) -> u64 {
        let digits = self.trim_matches(|c: char| !c.is_ascii_digit());
        digits.parse().expect("made by `from_number`")
    }
}

/// How a case picks its ids.
#[derive(Clone, Copy)]
pub enum Ids {
    Uniform(u64),
    /// About as often as one over the id's rank, as in Zipf's law.
    Skewed(u64),
    /// Never the same twice, so that every call misses.
    Fresh,
}

impl Ids {
    #[inline]
    pub fn pick(self, random: u64) -> u64 {
        use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
        static NEXT: AtomicU64 = AtomicU64::new(1 << 24);
        match self {
            Self::Uniform(count) => ((random >> 32) * count) >> 32,
            Self::Skewed(count) => {
                (count as f64).powf((random >> 32) as f64 / 2_f64.powi(32)) as u64 - 1
            }
            Self::Fresh => NEXT.fetch_add(1, Relaxed),
        }
    }

    /// The ids to load before timing.
    pub fn all(self) -> std::ops::Range<u64> {
        match self {
            Self::Uniform(count) | Self::Skewed(count) => 0..count,
            Self::Fresh => 0..0,
        }
    }
}
