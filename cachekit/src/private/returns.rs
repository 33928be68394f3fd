//! The probe that finds the value inside a return type, and the calls that need to know it.

use std::marker::PhantomData;
use std::ops::{ControlFlow, Deref};
use std::time::Duration;

use super::Variant;
use crate::{Cache, Entries, Entry, Eviction, Key, Returned, Value, Write};

probe_steps!(InWrapper, InResultOfOption, InOneLayer, Unwrapped);

/// Starts the probe.
#[inline]
pub fn returns<R>() -> InWrapper<R> {
    InWrapper(PhantomData)
}

macro_rules! layers {
    ($($step:ident<$($parameter:ident),*>: $returned:ty, or $inferred:ty as <$($fresh:ident),*>;)*) => {$(
        impl<$($parameter),*> $step<$returned> {
            #[inline]
            pub fn found(&self) -> Returns<V, $returned> {
                Returns::new()
            }

            /// The same layers around types that are yet to be inferred, for `impl Trait`.
            #[inline]
            pub fn inferred<$($fresh),*>(&self) -> Returns<W, $inferred> {
                Returns::new()
            }
        }
    )*};
}

layers! {
    InResultOfOption<V, E>: Result<Option<V>, E>, or Result<Option<W>, F> as <W, F>;
    InOneLayer<V, E>: Result<V, E>, or Result<W, F> as <W, F>;
    InOneLayer<V>: Option<V>, or Option<W> as <W>;
    Unwrapped<V>: V, or W as <W>;
}

#[cfg(feature = "axum")]
layers! {
    InWrapper<V, E>: Result<axum::Json<V>, E>, or Result<axum::Json<W>, F> as <W, F>;
    InWrapper<V>: axum::Json<V>, or axum::Json<W> as <W>;
}

#[cfg(feature = "actix-web")]
layers! {
    InWrapper<V, E>: Result<actix_web::web::Json<V>, E>, or Result<actix_web::web::Json<W>, F> as <W, F>;
    InWrapper<V>: actix_web::web::Json<V>, or actix_web::web::Json<W> as <W>;
}

/// Says that a function returns `R`, around the value `V`.
pub struct Returns<V, R>(PhantomData<fn() -> (V, R)>);

impl<V, R> Returns<V, R> {
    #[inline]
    pub(super) fn new() -> Self {
        Self(PhantomData)
    }

    #[inline]
    pub fn returning(self, _: Option<R>) -> Self {
        self
    }

    /// Lets the body decide what `impl Trait` stands for.
    #[inline]
    pub fn decided_by<Body: Future<Output = R>>(&self, body: Body) -> Body {
        body
    }

    pub fn write<'a>(&self, cache: &Cache, eviction: Eviction) -> Write<'a, V> {
        cache.write(eviction)
    }

    pub fn commits(&self, body: impl Future<Output = R>) -> impl Future<Output = R>
    where
        R: Returned<V>,
    {
        crate::commit::commits_returning(body)
    }

    /// Passes `stale_if_error` on, if there can be an error.
    #[inline]
    pub fn on_error(&self, stale_if_error: Duration) -> Duration
    where
        R: Fallible,
    {
        stale_if_error
    }
}

/// What a single-key reader evaluates before it knows whether it has a near hit.
pub struct Read<'a> {
    pub key: &'a Key,
    pub tags: &'a [Key],
    pub names_dependencies: bool,
    pub schema: u32,
    pub near: bool,
    pub variant: Variant,
    pub bypass: bool,
}

impl<V: Value, R> Returns<V, R> {
    #[inline]
    pub fn begin(&self, cache: &Cache, read: Read<'_>) -> ControlFlow<R, Entry<V>>
    where
        R: Returned<V>,
    {
        let Read { key, tags, .. } = read;
        if read.bypass {
            // A load around this call depends on its tags all the same.
            let entry = tags
                .iter()
                .cloned()
                .fold(cache.entry(key.clone()), Entry::tag);
            return ControlFlow::Continue(entry.bypass(true));
        }
        cache.begin(
            key,
            tags,
            (read.schema, read.names_dependencies),
            read.near,
            read.variant,
        )
    }

    #[inline]
    #[track_caller]
    pub fn begin_installed(&self, read: Read<'_>) -> ControlFlow<R, Entry<V>>
    where
        R: Returned<V>,
    {
        Cache::with_installed(|cache| self.begin(cache, read))
    }

    pub fn entry(&self, cache: &Cache, key: Key) -> Entry<V> {
        cache.entry(key)
    }

    pub fn entries<Id>(
        &self,
        cache: &Cache,
        ids: Vec<Id>,
        key: impl FnMut(&Id) -> Key,
    ) -> Entries<Id, V> {
        cache.entries(ids, key)
    }

    #[inline]
    pub fn if_value(&self) -> PhantomData<Self> {
        PhantomData
    }
}

/// The step after [`Returns`], for a type that is no [`Value`].
pub struct NotAValue<V>(PhantomData<fn() -> V>);

impl<V> NotAValue<V> {
    pub fn if_value(&self) -> PhantomData<V> {
        PhantomData
    }
}

impl<V, R> Deref for Returns<V, R> {
    type Target = NotAValue<V>;

    #[inline]
    fn deref(&self) -> &NotAValue<V> {
        &NotAValue(PhantomData)
    }
}

/// Takes the result of `if_value`. For a type that is no [`Value`] this has no return type, so the
/// compiler reports the mistake once, and not at each later call.
#[inline]
pub fn cacheable<Probed: Cacheable>(_: PhantomData<Probed>) -> Probed::Returns {
    Probed::returns()
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be cached",
    label = "a cached value is `Clone + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static`",
    note = "add `#[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]`, and return owned data",
    note = "`PartialEq` is how cachekit checks that a value comes back from the cache unchanged"
)]
pub trait Cacheable {
    type Returns;

    fn returns() -> Self::Returns;
}

#[diagnostic::do_not_recommend]
impl<V, R> Cacheable for Returns<V, R> {
    type Returns = Self;

    #[inline]
    fn returns() -> Self {
        Self::new()
    }
}

#[diagnostic::on_unimplemented(
    message = "`stale_if_error` never applies, because `{Self}` is not a `Result`",
    label = "return a `Result`, or remove this"
)]
pub trait Fallible {}

#[diagnostic::do_not_recommend]
impl<V, E> Fallible for Result<V, E> {}
