//! Warns when the default namespace is probably not the one that was meant.

use std::time::Duration;

use cachekit::backend::Backend;

use crate::options::Options;

/// Short, because the warning is optional and each command handles an outage itself.
const READ_TIMEOUT: Duration = Duration::from_secs(2);

/// Warns if no namespace was given and no service has cached anything in the default one.
pub async fn warn_if_unused(options: &Options) {
    let (None, Ok(backend)) = (options.given_namespace(), options.backend()) else {
        return;
    };
    let stamp = format!("{}:#", options.namespace());
    let found = tokio::time::timeout(READ_TIMEOUT, backend.read(vec![stamp.into()])).await;
    if matches!(found, Ok(Ok(found)) if found.iter().all(|stamp| stamp.bytes.is_none())) {
        warn(options, "nothing is cached");
    }
}

/// Suggests `--namespace`. `finding` says what is missing, such as "nothing is cached".
pub fn warn(options: &Options, finding: &str) {
    options.output().warn(format!(
        "{finding} in the default namespace, {}: if your service sets another, pass --namespace \
         NAME or set CACHEKIT_NAMESPACE",
        options.namespace()
    ));
}
