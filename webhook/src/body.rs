//! Reads a review within limits of size, time and memory.

use std::{error::Error, time::Duration};

use bytes::Bytes;
use http::StatusCode;
use http_body_util::{BodyExt, Limited};
use hyper::body::Body;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

use crate::routes::Rejection;

/// The API server takes objects of up to 3 MiB, and a review may hold two.
const MAX_BODY: usize = 8 << 20;
/// What a review has beyond this comes out of [`SHARED_ROOM`], so large ones cannot crowd usual ones out.
const USUAL_BODY: usize = 64 << 10;
const SHARED_ROOM: usize = 8 * MAX_BODY;
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Reader {
    room: Semaphore,
}

#[derive(Default)]
pub struct Received<'a> {
    pub bytes: Vec<u8>,
    room: Option<SemaphorePermit<'a>>,
}

impl Default for Reader {
    fn default() -> Self {
        Self { room: Semaphore::new(SHARED_ROOM) }
    }
}

impl Reader {
    pub async fn read<B>(&self, mut body: B) -> Result<Received<'_>, Rejection>
    where
        B: Body<Data = Bytes, Error: Error + Send + Sync + 'static> + Unpin,
    {
        let late = |_| Rejection(StatusCode::REQUEST_TIMEOUT, format!("a review must arrive within {TIMEOUT:?}"));
        let outcome = timeout(TIMEOUT, self.gather(&mut body)).await.map_err(late)?;
        if outcome.is_err() {
            // Closing with the body unread would reset the connection, and the sender might never see the answer.
            let mut rest = Limited::new(body, 2 * MAX_BODY);
            let _ = timeout(TIMEOUT, async { while let Some(Ok(_)) = rest.frame().await {} }).await;
        }
        outcome
    }

    async fn gather(
        &self,
        body: &mut (impl Body<Data = Bytes, Error: Error> + Unpin),
    ) -> Result<Received<'_>, Rejection> {
        let too_large =
            || Rejection(StatusCode::PAYLOAD_TOO_LARGE, format!("a review may be at most {} MiB", MAX_BODY >> 20));
        let no_room = |_| Rejection(StatusCode::SERVICE_UNAVAILABLE, "too many large reviews at once".to_owned());
        let broken = |error| Rejection(StatusCode::BAD_REQUEST, format!("cannot read the review: {error}"));

        let announced = usize::try_from(body.size_hint().lower()).ok().filter(|size| *size <= MAX_BODY);
        let mut received = Received::default();
        // Only bytes that have arrived take room, or announcing a size would be enough to use it up.
        received.bytes.reserve(announced.ok_or_else(too_large)?.min(USUAL_BODY));
        while let Some(frame) = body.frame().await {
            let Ok(data) = frame.map_err(broken)?.into_data() else { continue };
            let size = received.bytes.len() + data.len();
            if size > MAX_BODY {
                return Err(too_large());
            }
            if size > USUAL_BODY {
                let excess = data.len().min(size - USUAL_BODY);
                let more = self.room.try_acquire_many(excess as u32).map_err(no_room)?;
                match &mut received.room {
                    Some(room) => room.merge(more),
                    None => received.room = Some(more),
                }
            }
            received.bytes.extend_from_slice(&data);
        }
        Ok(received)
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::Full;

    use super::*;

    #[tokio::test]
    async fn large_reviews_share_a_bounded_room_that_usual_ones_do_not_need() {
        let reader = Reader::default();
        let read = async |size| reader.read(Full::new(vec![b' '; size].into())).await.map_err(|rejection| rejection.0);
        assert_eq!(read(MAX_BODY + 1).await.err(), Some(StatusCode::PAYLOAD_TOO_LARGE));
        let mut held = Vec::new();
        for _ in 0..16 {
            held.push(read(USUAL_BODY + SHARED_ROOM / 16).await.unwrap());
        }
        assert_eq!(read(USUAL_BODY + 1).await.err(), Some(StatusCode::SERVICE_UNAVAILABLE));
        assert_eq!(read(USUAL_BODY).await.unwrap().bytes.len(), USUAL_BODY);
        held.clear();
        assert_eq!(read(MAX_BODY).await.unwrap().bytes.len(), MAX_BODY);
    }
}
