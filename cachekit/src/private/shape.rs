//! The probe that finds the value inside a return type, and the calls that need to know it.

use std::marker::PhantomData;
use std::ops::{ControlFlow, Deref};
use std::time::Duration;

use crate::{Cache, Entries, Entry, Eviction, Key, Returned, Value, Write};

ladder!(InResultOfOption, InOneLayer, Bare);

/// Starts the probe.
#[inline]
pub fn returns<R>() -> InResultOfOption<R> {
    InResultOfOption(PhantomData)
}

macro_rules! layers {
    ($($rung:ident<$($parameter:ident),*>: $returned:ty, or $alike:ty as <$($fresh:ident),*>;)*) => {$(
        impl<$($parameter),*> $rung<$returned> {
            #[inline]
            pub fn shape(&self) -> Shape<V, $returned> {
                Shape::new()
            }

            /// The same layers around types that are yet to be inferred, for `impl Trait`.
            #[inline]
            pub fn alike<$($fresh),*>(&self) -> Shape<W, $alike> {
                Shape::new()
            }
        }
    )*};
}

layers! {
    InResultOfOption<V, E>: Result<Option<V>, E>, or Result<Option<W>, F> as <W, F>;
    InOneLayer<V, E>: Result<V, E>, or Result<W, F> as <W, F>;
    InOneLayer<V>: Option<V>, or Option<W> as <W>;
    Bare<V>: V, or W as <W>;
}

/// Says that a function returns `R`, around the value `V`.
pub struct Shape<V, R>(PhantomData<fn() -> (V, R)>);

impl<V, R> Shape<V, R> {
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

    #[inline]
    pub fn begin(
        &self,
        cache: &Cache,
        key: Key,
        schema: u32,
        near: bool,
        bypass: bool,
    ) -> ControlFlow<R, Entry<V>>
    where
        V: Value,
        R: Returned<V>,
    {
        if bypass {
            return ControlFlow::Continue(cache.entry(key).bypass(true));
        }
        cache.begin(key, schema, near)
    }

    #[inline]
    #[track_caller]
    pub fn begin_installed(
        &self,
        key: Key,
        schema: u32,
        near: bool,
        bypass: bool,
    ) -> ControlFlow<R, Entry<V>>
    where
        V: Value,
        R: Returned<V>,
    {
        Cache::with_installed(|cache| self.begin(cache, key, schema, near, bypass))
    }

    pub fn entry(&self, cache: &Cache, key: Key) -> Entry<V>
    where
        V: Value,
    {
        cache.entry(key)
    }

    pub fn entries<Id>(
        &self,
        cache: &Cache,
        ids: Vec<Id>,
        key: impl FnMut(&Id) -> Key,
    ) -> Entries<Id, V>
    where
        V: Value,
    {
        cache.entries(ids, key)
    }

    pub fn write<'a>(&self, cache: &Cache, eviction: Eviction) -> Write<'a, V> {
        cache.write(eviction)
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

impl<V: PartialEq, R> Shape<V, R> {
    #[inline]
    pub fn equality(&self) -> Option<fn(&V, &V) -> bool> {
        Some(V::eq)
    }
}

impl<V: Value, R> Shape<V, R> {
    #[inline]
    pub fn verdict(&self) -> PhantomData<Self> {
        PhantomData
    }
}

/// The rung below [`Shape`], for values that are not `PartialEq`, or no [`Value`] at all.
pub struct Lacking<V>(PhantomData<fn() -> V>);

impl<V> Lacking<V> {
    #[inline]
    pub fn equality(&self) -> Option<fn(&V, &V) -> bool> {
        None
    }

    pub fn verdict(&self) -> PhantomData<V> {
        PhantomData
    }
}

impl<V, R> Deref for Shape<V, R> {
    type Target = Lacking<V>;

    #[inline]
    fn deref(&self) -> &Lacking<V> {
        &Lacking(PhantomData)
    }
}

/// Turns a verdict back into its shape. For a type that is no [`Value`] there is no such shape, so
/// the compiler reports that once, and not at each call that would need it.
#[inline]
pub fn cacheable<Verdict: Cacheable>(_: PhantomData<Verdict>) -> Verdict::Shape {
    Verdict::shape()
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be cached",
    label = "a cached value is `Serialize + DeserializeOwned + Clone + Send + Sync + 'static`",
    note = "add `#[derive(Clone, serde::Serialize, serde::Deserialize)]`, and return owned data"
)]
pub trait Cacheable {
    type Shape;

    fn shape() -> Self::Shape;
}

#[diagnostic::do_not_recommend]
impl<V, R> Cacheable for Shape<V, R> {
    type Shape = Self;

    #[inline]
    fn shape() -> Self {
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
