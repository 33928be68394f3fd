//! The macros, documented here so that their examples run against this crate.

/// Makes a [`Key`](crate::Key) from a template.
///
/// A placeholder is a variable in scope, a field of one, or a name given after the template. Its
/// value is borrowed and written through `Serialize`.
///
/// ```
/// use cachekit::key;
///
/// let id = 42;
/// assert_eq!(key!("product:{id}").as_str(), "product:42");
///
/// // No value can forge a separator.
/// let email = "Ada:1@example.com";
/// assert_eq!(
///     key!("user:{email}", email = email.to_lowercase()).as_str(),
///     "user:ada%3A1@example.com",
/// );
/// ```
#[macro_export]
macro_rules! key {
    ($($template_and_values:tt)*) => {
        $crate::__private::key!($crate, $($template_and_values)*)
    };
}
