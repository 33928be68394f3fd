//! Arguments that a cached function needs, but that its result does not depend on.

use std::rc::Rc;
use std::sync::Arc;

use crate::Cache;

/// Marks a type as a way to reach data, such as a pool or a client, rather than as data.
///
/// [`#[cached]`](macro@crate::cached) refuses an argument that is not in the key, unless it is
/// skipped or is a handle. [`Cache`] and sqlx's pools are handles, and so are a reference, `Arc`,
/// `Box` and `Option` of one.
///
/// ```
/// # use cachekit::cached;
/// struct Api {
///     base_url: String,
/// }
///
/// impl cachekit::Handle for Api {}
///
/// #[cached(key = "rate:{currency}")]
/// async fn rate(api: &Api, currency: &str) -> f64 {
///     // …
/// #   1.0
/// }
/// ```
///
/// A type that carries a tenant or a user is not a handle: two of them would share entries.
/// Only a sqlx pool tells cachekit which database it reaches.
#[diagnostic::on_unimplemented(
    message = "this argument is not wholly in the key, so calls that differ in it would share an entry",
    label = "add it to the key, or list it in `skip(…)`",
    note = "a client or a pool of your own can implement `cachekit::Handle` instead"
)]
pub trait Handle {}

#[diagnostic::do_not_recommend]
impl Handle for Cache {}
#[diagnostic::do_not_recommend]
impl<T: Handle + ?Sized> Handle for &T {}
#[diagnostic::do_not_recommend]
impl<T: Handle + ?Sized> Handle for Arc<T> {}
#[diagnostic::do_not_recommend]
impl<T: Handle + ?Sized> Handle for Rc<T> {}
#[diagnostic::do_not_recommend]
impl<T: Handle + ?Sized> Handle for Box<T> {}
#[diagnostic::do_not_recommend]
impl<T: Handle> Handle for Option<T> {}
