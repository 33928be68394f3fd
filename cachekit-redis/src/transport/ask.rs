//! Commands that share nothing with other callers.

use std::mem;

use tokio::sync::oneshot;

use crate::resp::Value;

pub(super) struct Ask {
    commands: Vec<u8>,
    count: usize,
    /// Returns whether the replies had the expected shape.
    finish: Option<Box<dyn FnOnce(Vec<Value>) -> bool + Send>>,
}

impl Ask {
    /// The receiver has the decoded replies by the time that the call is answered.
    pub fn new<T: Send + 'static>(
        commands: Vec<u8>,
        count: usize,
        decode: impl FnOnce(Vec<Value>) -> Option<T> + Send + 'static,
    ) -> (Box<Self>, oneshot::Receiver<T>) {
        let (sender, receiver) = oneshot::channel();
        let finish = move |replies| decode(replies).map(|it| sender.send(it)).is_some();
        let ask = Self {
            commands,
            count,
            finish: Some(Box::new(finish)),
        };
        (Box::new(ask), receiver)
    }

    pub fn write(&mut self, out: &mut Vec<u8>) -> usize {
        out.extend(mem::take(&mut self.commands));
        self.count
    }

    pub fn finish(&mut self, replies: &mut Vec<Value>) -> bool {
        (self.finish.take()).is_some_and(|finish| finish(mem::take(replies)))
    }
}
