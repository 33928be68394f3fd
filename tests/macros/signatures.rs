//! Every kind of async function can be annotated, and keeps its signature.

use std::error::Error;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;

use cachekit::{Cache, cache_config, cached, evicts};
use futures_util::future::BoxFuture;
use serde::Serialize;

use crate::support::{Failure, is_cached, isolated, run, runs};

fn is_send<F: Future + Send>(future: F) -> F {
    future
}

#[tokio::test]
async fn every_kind_of_receiver_is_cached() {
    struct Repo(Cache);

    #[cache_config(cache = self.0)]
    impl Repo {
        #[cached(key = "shared:{id}")]
        async fn shared(&self, id: u8) -> u32 {
            run()
        }

        #[cached(key = "unique:{id}", autocommit)]
        async fn unique(&mut self, id: u8) -> u32 {
            self.0 = self.0.clone();
            run()
        }

        #[cached(key = "owned:{id}")]
        async fn owned(self, id: u8) -> u32 {
            drop(self);
            run()
        }

        #[cached(key = "arc:{id}")]
        async fn arc(self: Arc<Self>, id: u8) -> u32 {
            drop(self);
            run()
        }

        #[cached(key = "pinned:{id}", autocommit)]
        async fn pinned(self: Pin<&mut Self>, id: u8) -> u32 {
            run()
        }

        #[evicts(key = "owned:{id}")]
        async fn consume(mut self: Box<Self>, id: u8) {
            self.0 = Cache::disabled();
        }
    }

    isolated(async {
        let repo = || Repo(Cache::installed());
        for _ in 0..2 {
            assert_eq!(is_send(repo().shared(1)).await, 1);
            assert_eq!(is_send(repo().unique(1)).await, 2);
            assert_eq!(is_send(repo().owned(1)).await, 3);
            assert_eq!(is_send(Arc::new(repo()).arc(1)).await, 4);
            assert_eq!(is_send(Pin::new(&mut repo()).pinned(1)).await, 5);
        }
        is_send(Box::new(repo()).consume(1)).await;
        assert_eq!(repo().owned(1).await, 6);
    })
    .await;
}

#[tokio::test]
async fn the_four_return_types_are_told_apart_through_aliases() {
    type Maybe = Option<u32>;
    type Fallible<T> = Result<T, Failure>;
    type Both = Fallible<Maybe>;

    #[cached(key = "n:{id}")]
    async fn plain(id: u8) -> u32 {
        run()
    }
    #[cached(key = "n:{id}")]
    async fn maybe(id: u8) -> Maybe {
        run();
        None
    }
    #[cached(key = "n:{id}")]
    async fn fallible(id: u8) -> Fallible<u32> {
        run();
        Err(Failure)
    }
    #[cached(key = "n:{id}")]
    async fn both(id: u8) -> Both {
        run();
        Err(Failure)
    }

    isolated(async {
        assert_eq!(plain(1).await, 1);
        assert_eq!(maybe(1).await, Some(1));
        assert_eq!(fallible(1).await, Ok(1));
        assert_eq!(both(1).await, Ok(Some(1)));

        assert_eq!((maybe(2).await, both(2).await), (None, Ok(None)));
        assert_eq!(runs(), 2, "`None` is cached");
        assert_eq!(
            (fallible(3).await, both(3).await),
            (Err(Failure), Err(Failure))
        );
        assert_eq!(runs(), 4, "`Err` is not");
    })
    .await;
}

#[tokio::test]
async fn early_returns_question_marks_and_coercions_work_as_in_the_function() {
    #[cached(key = "parsed:{text}")]
    async fn parse(text: &str) -> Result<Box<[u32]>, Box<dyn Error>> {
        run();
        if text.is_empty() {
            return Err(Box::new(std::fmt::Error));
        }
        if text == "none" {
            return Ok(Box::new([]));
        }
        Ok(Box::new([text.parse()?]))
    }

    isolated(async {
        for _ in 0..2 {
            assert_eq!(*is_send(parse("7")).await.unwrap(), [7]);
            assert!(parse("none").await.unwrap().is_empty());
        }
        assert_eq!(runs(), 2);
        assert!(parse("").await.is_err());
        assert!(parse("x").await.is_err());
    })
    .await;
}

#[tokio::test]
async fn arguments_may_be_borrowed_moved_mutated_or_patterns() {
    struct Point {
        x: i32,
        y: i32,
    }

    #[cached(key = "p:{a}:{b}:{x}:{y}:{name}:{type}:{list}")]
    async fn mixed<'a>(
        (a, b): (u8, &'a str),
        &Point { x, y }: &'a Point,
        mut name: String,
        r#type: char,
        list: &[u8],
        _: Rc<()>,
        #[cfg(any())] absent: Missing,
    ) -> String {
        name.push_str(b);
        run();
        name
    }

    isolated(async {
        for _ in 0..2 {
            let call = mixed(
                (1, "b"),
                &Point { x: 2, y: -3 },
                "n".into(),
                't',
                &[4],
                Rc::new(()),
            );
            assert_eq!(call.await, "nb");
        }
        assert_eq!(runs(), 1);
        assert!(is_cached("p:1:b:2:-3:n:t:[4]").await);
    })
    .await;
}

#[tokio::test]
async fn generic_functions_and_opaque_types_are_cached() {
    #[cached(key = "echo:{value}")]
    async fn echo<T>(value: T) -> Option<T>
    where
        T: cachekit::Value,
    {
        run();
        Some(value)
    }
    #[cached(key = "named:{name}")]
    async fn named(name: impl Serialize) -> Result<u32, impl std::fmt::Debug> {
        Ok::<_, Failure>(run())
    }
    #[evicts(key = "named:{name}")]
    async fn rename(name: &str) -> Result<impl std::fmt::Display, Failure> {
        Ok("done")
    }

    isolated(async {
        assert_eq!((echo(5).await, echo(5).await), (Some(5), Some(5)));
        assert_eq!(named("a").await.unwrap(), 2);
        assert_eq!(named('a').await.unwrap(), 2);
        assert_eq!(rename("a").await.unwrap().to_string(), "done");
        assert_eq!(named("a").await.unwrap(), 3);
    })
    .await;
}

#[tokio::test]
async fn a_recursive_function_reuses_its_own_entries() {
    #[cached]
    async fn fibonacci(n: u64) -> u64 {
        run();
        match n {
            0 | 1 => n,
            _ => Box::pin(fibonacci(n - 1)).await + Box::pin(fibonacci(n - 2)).await,
        }
    }

    isolated(async {
        assert_eq!(is_send(fibonacci(20)).await, 6765);
        assert_eq!(runs(), 21);
    })
    .await;
}

#[tokio::test]
async fn native_traits_and_functions_that_return_futures_are_cached() {
    trait Source: Sync {
        async fn native(&self, id: u8) -> u32;

        #[cached(key = "provided:{id}")]
        fn provided(&self, id: u8) -> impl Future<Output = u32> + Send {
            async move { run() }
        }

        fn boxed(&self, id: u8) -> BoxFuture<'_, Result<u32, Failure>>;
    }

    impl Source for () {
        #[cached(key = "native:{id}")]
        async fn native(&self, id: u8) -> u32 {
            run()
        }

        #[cached(key = "boxed:{id}")]
        fn boxed(&self, id: u8) -> BoxFuture<'_, Result<u32, Failure>> {
            Box::pin(async move { Ok(run()) })
        }
    }

    isolated(async {
        for _ in 0..2 {
            assert_eq!(().native(1).await, 1);
            assert_eq!(().provided(1).await, 2);
            assert_eq!(().boxed(1).await, Ok(3));
        }
    })
    .await;
}

#[tokio::test]
async fn functions_from_macro_rules_and_with_our_own_names_are_cached() {
    macro_rules! getter {
        ($name:ident($argument:ident: $type:ty) -> $output:ty, $key:expr, $ttl:literal, $body:block) => {
            #[cached(key = $key, ttl = $ttl)]
            async fn $name($argument: $type) -> $output $body
        };
    }
    getter!(generated(id: u8) -> Option<u32>, "generated:{id}", "1m", { Some(run()) });

    #[cached(key = "names:{entry}:{key}:{scope}:{shape}")]
    async fn names(entry: u8, key: u8, scope: u8, shape: u8) -> u32 {
        #![allow(non_snake_case)]
        let Hit = run();
        Hit.min(9)
    }

    isolated(async {
        for _ in 0..2 {
            assert_eq!(generated(1).await, Some(1));
            assert_eq!(names(1, 2, 3, 4).await, 2);
        }
    })
    .await;
}

#[tokio::test]
async fn the_crate_may_have_another_path() {
    mod vendor {
        pub use cachekit as renamed;
    }

    #[vendor::renamed::cached(crate = vendor::renamed, key = "renamed:{id}")]
    async fn renamed(id: u8) -> u32 {
        run()
    }

    isolated(async {
        assert_eq!((renamed(1).await, renamed(1).await), (1, 1));
    })
    .await;
}
