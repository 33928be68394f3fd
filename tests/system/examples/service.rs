//! One running instance of an example that serves HTTP.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, ExitStatus};

use cachekit_tests::host::{Process, Scratch};
use cachekit_tests::{PATIENCE, eventually, eventually_some};
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use reqwest::{Client, Method, RequestBuilder};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub struct Service {
    process: Mutex<Process>,
    scratch: Scratch,
    client: Client,
    address: String,
}

impl Service {
    /// Starts `program` with these environment variables and no others, and waits until it listens.
    pub async fn start(program: &Path, settings: &[(&str, &str)]) -> Self {
        let scratch = Scratch::create();
        let log = File::create(scratch.path().join("log")).unwrap();
        let mut command = Command::new(program);
        command.env_clear().env("LISTEN", "127.0.0.1:0");
        command.envs(settings.iter().copied());
        command.stdout(log.try_clone().unwrap()).stderr(log);
        let client = Client::builder().no_proxy().timeout(PATIENCE);
        let mut service = Self {
            process: Mutex::new(Process::spawn(&mut command)),
            scratch,
            client: client.build().unwrap(),
            address: String::new(),
        };
        let listening = service.logs("message", "listening").await;
        service.address = listening["fields"]["address"].as_str().unwrap().into();
        service
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let url = format!("http://{}{path}", self.address);
        self.client.request(method, url)
    }

    pub async fn status(&self, path: &str) -> u16 {
        let response = self.request(Method::GET, path).send().await;
        response.unwrap().status().as_u16()
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> T {
        answer(self.request(Method::GET, path)).await
    }

    pub async fn scrape(&self) -> String {
        let response = self.request(Method::GET, "/metrics").send().await;
        response.unwrap().text().await.unwrap()
    }

    fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.scratch.path().join("log")).unwrap()).into()
    }

    pub fn log(&self) -> Vec<Value> {
        let output = self.output();
        let lines = output.lines().map(serde_json::from_str);
        lines.filter_map(Result::ok).collect()
    }

    /// Waits for a log line whose `field` starts with `text`.
    pub async fn logs(&self, field: &str, text: &str) -> Value {
        eventually_some(&format!("the service logs {text}"), || async {
            let ended = self.process.lock().exit_status();
            let found = self.log().into_iter().find(|line| {
                let value = line["fields"][field].as_str();
                value.is_some_and(|value| value.starts_with(text))
            });
            let is_hopeless = found.is_none() && ended.is_some();
            assert!(!is_hopeless, "the service ended:\n{}", self.output());
            found
        })
        .await
    }

    pub fn signal(&self, signal: Signal) {
        self.process.lock().signal(signal);
    }

    /// Waits for the process to end, and returns how it did and what it printed.
    pub async fn ended(&self) -> (ExitStatus, String) {
        let status = || self.process.lock().exit_status();
        eventually("the service ends", || async { status().is_some() }).await;
        (status().unwrap(), self.output())
    }
}

pub async fn answer<T: DeserializeOwned>(request: RequestBuilder) -> T {
    let response = request.send().await.unwrap().error_for_status();
    response.unwrap().json().await.unwrap()
}
