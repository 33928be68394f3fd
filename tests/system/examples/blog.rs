//! `examples/blog`, beside a twin that has the same rows and no cache.

use blog::Blog;
use cachekit::Cache;
use cachekit_redis::RedisBackend;
use cachekit_tests::{PATIENCE, Postgres, Redis};
use futures_util::future::join_all;
use nix::sys::signal::Signal;
use reqwest::{Client, Method};
use serde_json::{Value, json};
use sqlx::PgPool;
use tokio::net::TcpListener;

use super::build::{executable, readme};
use super::service::{Service, answer};

/// Most lists have a second page. Di has written nothing.
const ROWS: &str = "
    INSERT INTO users (name) VALUES ('Ada'), ('Bob'), ('Cy'), ('Di');
    INSERT INTO follows VALUES (3, 1), (3, 2), (3, 4), (1, 2);
    INSERT INTO articles (author_id, title, body, favourites)
        SELECT 1 + (n > 12)::int, 'title ' || n, 'body', 2 FROM generate_series(1, 14) n;
    INSERT INTO favourites SELECT u, n FROM generate_series(3, 4) u, generate_series(1, 14) n;
    INSERT INTO comments (article_id, author_id, body)
        SELECT 12, 1 + n % 4, 'comment ' || n FROM generate_series(1, 12) n";

/// The viewer, the request and its body. Each write changes some page.
const WRITES: [(i64, &str, &str); 18] = [
    (0, "POST /users", r#"{"name": "Eve"}"#),
    (1, "PUT /me/name", r#"{"name": "Grace"}"#),
    (2, "PUT /me/name", r#"{"name": "aDa"}"#),
    (2, "PUT /me/name", r#"{"name": "ADA"}"#),
    (4, "PUT /me/follows/1", ""),
    (3, "DELETE /me/follows/2", ""),
    (4, "POST /articles", r#"{"title": "first", "body": "b"}"#),
    (1, "POST /articles", r#"{"title": "more", "body": "b"}"#),
    (1, "PUT /articles/12", r#"{"title": "edited", "body": "c"}"#),
    (1, "PUT /articles/1", r#"{"title": "old", "body": "c"}"#),
    (1, "PUT /me/favourites/12", ""),
    (3, "DELETE /me/favourites/12", ""),
    (3, "POST /articles/12/comments", r#"{"body": "late"}"#),
    (3, "POST /articles/1/comments", r#"{"body": "first"}"#),
    (1, "DELETE /comments/12", ""),
    (4, "PUT /me/name", r#"{"name": "Bob"}"#),
    (2, "DELETE /articles/14", ""),
    (1, "DELETE /articles/12", ""),
];

/// Each read's viewer and request, some for rows that do not exist at first.
fn reads() -> Vec<(i64, String)> {
    let names = ["ada", "ADA", "bob", "Di", "eve", "grace"];
    let mut reads: Vec<_> = names.map(|name| (0, format!("/users/named/{name}"))).into();
    for id in [1, 12, 14, 15, 16] {
        reads.extend([0, 1, 3].map(|viewer| (viewer, format!("/articles/{id}"))));
    }
    for page in 0..2 {
        reads.push((0, format!("/articles?page={page}")));
        reads.extend([1, 12].map(|id| (0, format!("/articles/{id}/comments?page={page}"))));
        for user in 1..=4 {
            reads.push((0, format!("/users/{user}/articles?page={page}")));
            reads.push((0, format!("/users/{user}/favourites?page={page}")));
            reads.push((user, format!("/me/feed?page={page}")));
        }
    }
    reads
}

async fn database() -> PgPool {
    let pool = Postgres::shared().await.fresh_pool().await;
    blog::MIGRATIONS.run(&pool).await.unwrap();
    sqlx::raw_sql(ROWS).execute(&pool).await.unwrap();
    pool
}

/// The status and the body.
type Answer = (u16, String);

struct Instance {
    cache: Cache,
    url: String,
    client: Client,
}

impl Instance {
    async fn start(cache: Cache, pool: PgPool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = Client::builder().no_proxy().timeout(PATIENCE);
        let instance = Self {
            cache: cache.clone(),
            url: format!("http://{}", listener.local_addr().unwrap()),
            client: client.build().unwrap(),
        };
        tokio::spawn(axum::serve(listener, blog::router(Blog { cache, pool })).into_future());
        instance
    }

    async fn on(redis: &Redis, pool: &PgPool) -> Self {
        let cache = Cache::builder(RedisBackend::open(redis.url()).unwrap());
        // A busy machine is not to count as an outage.
        Self::start(cache.timeout(PATIENCE).build(), pool.clone()).await
    }

    /// The viewer 0 is nobody.
    async fn send(&self, (viewer, request, body): (i64, &str, &str)) -> Answer {
        let (method, path) = request.split_once(' ').unwrap_or(("GET", request));
        let url = format!("{}{path}", self.url);
        let mut request = self.client.request(method.parse().unwrap(), url);
        if viewer != 0 {
            request = request.header("x-user-id", viewer);
        }
        let request = request.header("content-type", "application/json");
        let response = request.body(body.to_owned()).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    async fn read_all(&self) -> Vec<Answer> {
        let read = async |(viewer, path): (i64, String)| self.send((viewer, &path, "")).await;
        join_all(reads().into_iter().map(read)).await
    }

    /// Repeats every read until all are hits. Each answer on the way must be the `expected` one.
    async fn read_until_cached(&self, expected: &[Answer], after: &str) {
        let mut loads = Vec::new();
        for _ in 0..6 {
            let recording = self.cache.record();
            let answers = self.read_all().await;
            for ((read, answer), expected) in reads().iter().zip(&answers).zip(expected) {
                assert_eq!(answer, expected, "{read:?} after {after}");
            }
            loads = recording.loads();
            if loads.is_empty() {
                return assert!(recording.hits().len() >= answers.len());
            }
        }
        panic!("after {after}, these are never cached: {loads:?}");
    }
}

#[tokio::test]
async fn after_every_kind_of_write_every_read_matches_an_uncached_twin() {
    let (redis, pool) = (Redis::start().await, database().await);
    let reader = Instance::on(&redis, &pool).await;
    let writer = Instance::on(&redis, &pool).await;
    let twin = Instance::start(Cache::disabled(), database().await).await;

    let mut pages = twin.read_all().await;
    assert!(pages.iter().all(|(status, _)| [200, 404].contains(status)));
    reader.read_until_cached(&pages, "the start").await;
    for write in WRITES {
        let (status, body) = writer.send(write).await;
        assert_eq!(status, 200, "{write:?}: {body}");
        assert_eq!(twin.send(write).await.0, 200);
        let before = std::mem::replace(&mut pages, twin.read_all().await);
        assert_ne!(before, pages, "no read shows {write:?}");
        let after = format!("{write:?}");
        reader.read_until_cached(&pages, &after).await;
    }
}

#[tokio::test]
async fn a_write_ends_only_the_pages_that_show_its_row() {
    let (redis, pool) = (Redis::start().await, database().await);
    let blog = Instance::on(&redis, &pool).await;
    let pages = blog.read_all().await;
    blog.read_until_cached(&pages, "the start").await;

    let edit = (1, "PUT /articles/1", r#"{"title": "new", "body": "b"}"#);
    assert_eq!(blog.send(edit).await.0, 200);
    let recording = blog.cache.record();
    blog.read_all().await;
    let mut loads = recording.loads();
    loads.sort();
    loads.dedup();
    let expected = "article:1 favourites:3:1 favourites:4:1 feed:3:1 latest:1 written:1:1";
    assert_eq!(loads.join(" "), expected);
}

#[tokio::test]
async fn no_hit_differs_from_its_query_while_writes_race_with_reads() {
    let (redis, pool) = (Redis::start().await, database().await);
    let blog = Instance::on(&redis, &pool).await;
    let _check = blog.cache.check_hits();
    for write in WRITES {
        let ((status, _), _) = tokio::join!(blog.send(write), blog.read_all());
        assert_eq!(status, 200);
        blog.read_all().await;
    }
    let templates = blog.cache.stats().templates;
    assert!(templates.values().all(|stats| stats.audits > 0));
}

#[tokio::test]
async fn a_bad_request_is_refused_with_its_cause() {
    let blog = Instance::start(Cache::memory(), database().await).await;
    let pages = blog.read_all().await;
    for (request, status, cause) in [
        ((0, "/me/feed", ""), 401, "x-user-id"),
        ((0, "/articles?page=-1", ""), 400, "page"),
        ((0, "/users/named/a%00", ""), 400, "NUL"),
        ((0, "POST /users", r#"{"name": "ADA"}"#), 409, "taken"),
        ((1, "PUT /me/name", r#"{"name": "a b"}"#), 400, "a name is"),
        ((1, "PUT /me/favourites/99", ""), 404, "no such"),
        ((2, "DELETE /articles/1", ""), 404, "no such"),
    ] {
        let (got, body) = blog.send(request).await;
        assert!(got == status && body.contains(cause), "{request:?}: {body}");
    }
    assert_eq!(blog.read_all().await, pages);
}

#[tokio::test]
async fn the_program_answers_as_its_readme_says_and_stops_on_sigterm() {
    let redis = Redis::start().await;
    let database = Postgres::shared().await.fresh_database().await;
    let settings = [("DATABASE_URL", &*database), ("REDIS_URL", &redis.url())];
    let blog = Service::start(&executable("blog"), &settings).await;
    let write = async |method, path, body: Value| {
        let request = blog.request(method, path).header("x-user-id", 1);
        answer::<Value>(request.json(&body)).await
    };
    let post = json!({"title": "Hello", "body": "The first post."});
    write(Method::POST, "/users", json!({"name": "ada"})).await;
    write(Method::POST, "/articles", post).await;
    let mut lists = vec![blog.get::<Value>("/articles").await];
    write(Method::PUT, "/me/name", json!({"name": "grace"})).await;
    lists.push(blog.get("/articles").await);

    let readme = readme("blog");
    let shown = readme.lines().filter_map(|line| line.split_once("  # "));
    let shown = shown.map(|(_, list)| serde_json::from_str::<Value>(list).unwrap());
    assert_eq!(shown.collect::<Vec<_>>(), lists);
    blog.signal(Signal::SIGTERM);
    assert!(blog.ended().await.0.success());
}
