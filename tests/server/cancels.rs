//! HTTP/2 clients that cancel a response, and then read nothing more.

use tokio::io::AsyncWriteExt;

use crate::common::client::{PREFACE, frames};
use crate::rig::{Io, Rig, brisk, everywhere, hasty};

/// The first fits the kernel's buffers, and the second does not. The third is still being made.
const LARGE: [&str; 3] = ["/big?mb=1", "/big?mb=8", "/feed"];
const CANCEL: [u8; 4] = 8_u32.to_be_bytes();

/// A client with wide windows, which has had one whole response and the start of another.
async fn begin_download(rig: &Rig, path: &str) -> Io {
    let wide = (1_u32 << 30).to_be_bytes();
    let windows = [
        frames::frame(frames::SETTINGS, 0, 0, &[&[0, 4], &wide[..]].concat()),
        frames::frame(frames::WINDOW_UPDATE, 0, 0, &wide),
    ];
    let mut client = rig.connect().await;
    client.write_all(&[PREFACE, &windows.concat(), &frames::get(1, "/")].concat()).await.unwrap();
    frames::next(&mut client, frames::DATA).await.unwrap();
    client.write_all(&frames::get(3, path)).await.unwrap();
    frames::next(&mut client, frames::DATA).await.unwrap();
    client
}

async fn cancel(client: &mut Io, stream: u32) {
    client.write_all(&frames::frame(frames::RST_STREAM, 0, stream, &CANCEL)).await.unwrap();
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs the large send buffers of Linux")]
fn a_response_that_its_client_has_cancelled_is_not_owed() {
    everywhere(async |setup| {
        let (rig, mut clients) = (Rig::start(setup, brisk()).await, Vec::new());
        for path in LARGE {
            clients.push(begin_download(&rig, path).await);
        }
        rig.in_flight(1).await;
        for client in &mut clients {
            cancel(client, 3).await;
        }
        rig.in_flight(0).await;
        rig.expect_clean().await;
    });
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs the large send buffers of Linux")]
fn another_response_that_waits_behind_it_still_is() {
    let stall = async |setup, large| {
        let rig = Rig::start(setup, hasty()).await;
        let mut client = begin_download(&rig, large).await;
        rig.in_flight(0).await;
        client.write_all(&frames::get(5, "/held")).await.unwrap();
        rig.in_flight(1).await;
        rig.release();
        rig.in_flight(0).await;
        cancel(&mut client, 3).await;
        let report = rig.report().await;
        assert!(!report.cut().is_empty(), "{large}: {report}");
    };
    everywhere(async |setup| {
        tokio::join!(stall(setup, LARGE[0]), stall(setup, LARGE[1]));
    });
}
