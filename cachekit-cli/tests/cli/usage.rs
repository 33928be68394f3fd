//! Errors, exit codes and passwords, across all commands.

use cachekit_tests::host::Port;

use crate::support::{cachekit, finish};

#[tokio::test]
async fn a_mistake_in_the_arguments_names_the_fix_and_exits_with_2() {
    let cases: [(&[&str], &str); 6] = [
        (&["clear"], "pass --redis URL or set REDIS_URL"),
        (
            &["cdc", "remove"],
            "pass --database URL or set DATABASE_URL",
        ),
        (
            &["cdc", "remove", "--database", "sqlite:shop.db"],
            "needs a postgres://, mysql:// or mariadb:// URL",
        ),
        (
            &["cdc", "--config", "absent.toml"],
            "absent.toml: No such file",
        ),
        (&["inspect", "user:Ada L"], "%20"),
        (&["evict"], "KEY"),
    ];
    for (arguments, words) in cases {
        finish(cachekit(arguments)).await.failed_with(2, words);
        let json = finish(cachekit(&[arguments, &["--json"]].concat()))
            .await
            .failed_with(2, words);
        let json: serde_json::Value = serde_json::from_str(&json).unwrap();
        assert!(json["error"].is_string());
    }
}

#[tokio::test]
async fn an_argument_cannot_send_escape_codes_to_the_terminal() {
    for command in ["inspect", "timeline"] {
        let error = finish(cachekit(&[command, "a\x1b]0;b\x07\u{9b}"]))
            .await
            .failed_with(2, "error");
        assert!(
            !error.contains(|letter: char| letter.is_control() && letter != '\n'),
            "{error:?}"
        );
    }
}

#[tokio::test]
async fn no_output_shows_a_password() {
    let nobody = Port::reserve();
    let url = |scheme: &str| format!("{scheme}://user:hunter2@127.0.0.1:{}", nobody.number());
    let (redis, postgres, mysql) = (
        url("redis"),
        url("postgres") + "/shop?sslpassword=hunter2",
        url("mysql"),
    );
    let mangled = url("redis").replace("hunter2", "hunter2/ #x");
    let cases: [(&[&str], i32); 10] = [
        (&["--help"], 0),
        (&["cdc", "--help"], 0),
        (&["clear"], 1),
        (&["doctor"], 1),
        (&["cdc", "remove"], 1),
        (&["cdc", "remove", "--database", &mysql], 0),
        (&["clear", &redis], 2),
        (&["timeline", &postgres], 2),
        (&["clear", "--redis", &mangled], 2),
        (&["clear", "--redis", &postgres], 2),
    ];
    for (arguments, code) in cases {
        let mut command = cachekit(arguments);
        command.envs([
            ("REDIS_URL", &*redis),
            ("DATABASE_URL", &postgres),
            ("RUST_LOG", "trace"),
        ]);
        let finished = finish(command).await;
        assert!(
            finished.code == code && !format!("{finished:?}").contains("hunter2"),
            "{finished:?}"
        );
    }
}
