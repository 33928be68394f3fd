#![allow(unused)]

use cachekit::{cached, evicts, key, puts};

#[cached(key = "p:{a}{b}")] //~
async fn case_0(a: u8, b: u8) -> u32 {
    todo!()
}

#[cached(key = "p:{id")] //~
async fn case_1(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{id:?}")] //~
async fn case_2(id: i64) -> u32 {
    todo!()
}

#[cached(key = "#id")] //~
async fn case_3(id: i64) -> u32 {
    todo!()
}

#[evicts(key = "p:*")] //~
async fn case_4(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p {id}")] //~
async fn case_5(id: i64) -> u32 {
    todo!()
}

#[cached(key = "")] //~
async fn case_6(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:")] //~
async fn case_7(id: i64) -> u32 {
    todo!()
}

#[cached(key = 7)] //~
async fn case_8(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{0}")] //~
async fn case_9(id: i64) -> u32 {
    todo!()
}

#[evicts(key = ["p:{id}", "q:{id}"])] //~
async fn case_10(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{idd}")] //~
async fn case_11(id: i64) -> u32 {
    todo!()
}

#[cached(key = "p:{tenant}:{id}")] //~
async fn case_12(id: i64) -> u32 {
    todo!()
}

#[cached(key = |p| "p:{p.id}")] //~
async fn case_13(id: i64) -> u32 {
    todo!()
}

#[puts(key = |p| "p:{p.id}")] //~
async fn case_14(id: i64) -> u32 {
    todo!()
}

#[puts]
async fn case_15(id: i64) -> u32 { //~
    todo!()
}

#[cached(for id in ids.iter(), key = "p:{id}")] //~
async fn case_16(ids: Vec<i64>) -> u32 {
    todo!()
}

#[cached(for id in ids, key = "p")] //~
async fn case_17(ids: Vec<i64>) -> u32 {
    todo!()
}

#[cached(for (id, _) in ids, key = "p:{id}")] //~
async fn case_18(ids: Vec<(i64, i64)>) -> u32 {
    todo!()
}

#[cached(for id in ids, key = "p:{id}:{ids}")] //~
async fn case_19(ids: Vec<i64>) -> u32 {
    todo!()
}

#[cached(for id of ids, key = "p:{id}")] //~
async fn case_20(ids: Vec<i64>) -> u32 {
    todo!()
}

#[puts(for id in ids, key = "p:{id}")] //~
async fn case_21(ids: Vec<i64>) -> u32 {
    todo!()
}

#[evicts(for id in ids, key = "p")] //~
async fn case_22(ids: Vec<i64>) -> u32 {
    todo!()
}

#[evicts(for id in ids, key = "p:{id}", version = |v| *v)] //~
async fn case_23(ids: Vec<i64>) -> u32 {
    todo!()
}

fn case_24(id: i64) {
    key!("p:{id}", other = 1); //~
    key!("p:{id}", id); //~
    key!(id); //~
    key!("p:{id}-{id}"); //~
}

#[evicts(key = |ids| ids.iter().map(|id| format!("p:{id}")))] //~
async fn text_for_keys() -> Vec<u32> {
    todo!()
}

fn main() {}
