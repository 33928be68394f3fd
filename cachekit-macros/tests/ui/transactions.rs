#![allow(unused)]

use cachekit::{Tx, UnitOfWork, cached, evicts, puts};
use sqlx::{Acquire, PgConnection, PgExecutor, Postgres, Transaction};

type Conn<'a> = &'a mut PgConnection;

struct DatabaseTransaction;

struct Context;

#[evicts(key = "p:{id}")]
async fn case_0(tx: &mut Transaction<'_, Postgres>, id: i64) -> u32 { //~
    todo!()
}

#[evicts(key = "p:{id}")]
async fn case_1(conn: Conn<'_>, id: i64) -> u32 { //~
    todo!()
}

#[evicts(key = "p:{id}")]
async fn case_2(db: impl PgExecutor<'_>, id: i64) -> u32 { //~
    todo!()
}

#[evicts(key = "p:{id}")]
async fn case_3(db: impl Acquire<'_>, id: i64) -> u32 { //~
    todo!()
}

#[evicts(key = "p:{id}")]
async fn case_4(context: &mut Context, id: i64) -> u32 { //~
    todo!()
}

#[cached(key = "p:{id}")]
async fn case_5(context: &mut Context, id: i64) -> u32 { //~
    todo!()
}

#[cached(key = "p:{id}", autocommit)]
async fn case_6(context: &mut Context, id: i64) -> u32 { //~
    todo!()
}

#[evicts(key = "p:{id}")]
async fn case_7(txn: &DatabaseTransaction, id: i64) -> u32 { //~
    todo!()
}

impl Context {
    #[evicts(key = "p:{id}")]
    async fn case_8(&mut self, id: i64) {} //~
}

#[evicts(key = "p:{id}")]
async fn case_9(a: &mut Tx<Postgres>, b: &mut UnitOfWork, id: i64) -> u32 { //~
    todo!()
}

#[evicts(key = "p:{id}", tx = context)] //~
async fn case_10(context: &mut Context, id: i64) -> u32 {
    todo!()
}

#[evicts(key = "p:{id}", tx = conn)] //~
async fn case_11(conn: Conn<'_>, id: i64) -> u32 {
    todo!()
}

#[puts(key = "p:{id}")]
async fn case_12(tx: &mut Tx<Postgres>, id: i64) -> u32 { //~
    todo!()
}

#[puts(key = "p:{id}")]
async fn case_13(conn: Conn<'_>, id: i64) -> u32 { //~
    todo!()
}

#[evicts(key = "p:{id}", durable)] //~
async fn case_14(id: i64) -> u32 {
    todo!()
}

#[evicts(key = "p:{id}", durable)] //~
async fn case_15(work: &mut UnitOfWork, id: i64) -> u32 {
    todo!()
}

fn main() {}
