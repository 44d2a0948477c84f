//! Watch channels whose receivers wake only for news.

use std::mem;

use tokio::sync::watch::Sender;

pub fn send_if_different<T: PartialEq>(sender: &Sender<T>, value: T) {
    sender.send_if_modified(|current| mem::replace(current, value) != *current);
}
