//! Times the replica's load guard on its own: `cargo bench -p plimsoll-replica --bench load-guard`.

#[path = "../replica/src/load.rs"]
#[cfg_attr(test, allow(unused_imports, reason = "its tests are not run from here"))]
#[expect(dead_code, reason = "only the guard of a request is timed")]
mod load;

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use load::{LoadCounter, ProxyId};

const REQUESTS: u32 = 5_000_000;

fn nanoseconds_each(threads: u32, proxy: Option<ProxyId>) -> f64 {
    let load = Arc::new(LoadCounter::default());
    let _subscriber = load.changed();
    let started = Instant::now();
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| (0..REQUESTS).for_each(|_| drop(black_box(load.enter(proxy)))));
        }
    });
    assert_eq!(load.read(None).0, 0);
    started.elapsed().as_secs_f64() * 1e9 / f64::from(REQUESTS)
}

fn main() {
    for (case, threads, proxy) in [
        ("a direct client", 1, None),
        ("through a proxy", 1, Some(1)),
        ("through a proxy, two threads doing nothing else", 2, Some(1)),
    ] {
        println!("{:6.1} ns a request: {case}", nanoseconds_each(threads, proxy));
    }
}
