//! Lists the keys that start with a prefix.

use std::sync::Arc;

use cachekit::backend::BackendError;
use redis::{RedisResult, pipe};

use crate::connection::{Connector, Socket};
use crate::error::{explain, mentions};
use crate::report::primaries;

/// How many keys one `SCAN` looks at.
const PAGE: u32 = 1000;

pub(crate) async fn scan(
    connector: &Arc<Connector>,
    prefix: &str,
    mut found: impl FnMut(&[u8], u64),
) -> Result<(), BackendError> {
    let pattern = prefix.chars().flat_map(|c| ['\\', c]).collect::<String>() + "*";
    for address in primaries(connector).await? {
        let mut socket = Socket::to_server(connector, &address).await?;
        let mut cursor = String::from("0");
        loop {
            let mut request = pipe();
            request.cmd("SCAN").arg(&cursor);
            request.arg("MATCH").arg(&pattern).arg("COUNT").arg(PAGE);
            let ((next, names),): ((String, Vec<Vec<u8>>),) = socket.ask(&request).await?;
            for (name, length) in names.iter().zip(lengths(&mut socket, &names).await?) {
                match length {
                    // The key has expired or moved since the scan, or is not a string.
                    Ok(0) => {}
                    Err(error) if mentions(&error, &["MOVED", "ASK", "WRONGTYPE"]) => {}
                    Err(error) => return Err(explain(&address, &error)),
                    Ok(length) => found(name, length),
                }
            }
            if next == "0" {
                break;
            }
            cursor = next;
        }
    }
    Ok(())
}

async fn lengths(
    socket: &mut Socket,
    names: &[Vec<u8>],
) -> Result<Vec<RedisResult<u64>>, BackendError> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let mut request = pipe();
    for name in names {
        request.cmd("STRLEN").arg(name);
    }
    socket.ask(request.ignore_errors()).await
}
