//! Times routing through the balancer, lock included: `cargo bench -p plimsoll-routing`.

use std::collections::VecDeque;
use std::hint::black_box;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use plimsoll_routing::{
    Balancer, Fingerprint, Lease, Outcome, PolicyKind, ProbeResult, RouterSettings, RoutingRequest,
    UpstreamSpec,
};

const REQUESTS: usize = 30_000;
const IN_FLIGHT_PER_UPSTREAM: usize = 8;

fn messages(system: &str, user: &str) -> String {
    format!(r#"[{{"role":"system","content":"{system}"}},{{"role":"user","content":"{user}"}}]"#)
}

/// Microseconds for the decision alone, and for a request's whole life. The fleet is kept loaded,
/// and every prompt starts with one of a few system prompts that most upstreams come to hold.
fn time_requests(policy: PolicyKind, upstreams: usize) -> (f64, f64) {
    let balancer = Balancer::new(RouterSettings { policy, ..RouterSettings::default() });
    let fleet = (0..upstreams).map(|index| (UpstreamSpec::new(index.to_string()), Arc::new(())));
    for id in balancer.set_fleet(fleet.collect()) {
        balancer.set_models(id, Some(vec!["model".into()]));
        balancer.probed(id, ProbeResult::Ready);
    }
    let request = |index: usize| {
        let json = messages(&format!("{:4000}", index % 4), &format!("{index:<1000}"));
        let prompt = balancer.wants_fingerprint().then(|| Fingerprint::new(0, &[json.as_bytes()]));
        RoutingRequest {
            model: Some("model".into()),
            prompt,
            streamed: true,
            ..RoutingRequest::default()
        }
    };
    let requests: Vec<_> = (0..REQUESTS).map(request).collect();

    let mut leases = VecDeque::<Lease<()>>::new();
    let (started, mut deciding) = (Instant::now(), Duration::ZERO);
    for request in requests {
        let admitted = Instant::now();
        let Poll::Ready(Ok(lease)) =
            pin!(balancer.admit(request)).poll(&mut Context::from_waker(Waker::noop()))
        else {
            panic!("nothing is waiting for prefill, so nothing should be deferred");
        };
        deciding += admitted.elapsed();
        lease.first_token();
        leases.push_back(lease);
        if leases.len() > IN_FLIGHT_PER_UPSTREAM * upstreams {
            leases.pop_front().into_iter().for_each(|lease| lease.finish(Outcome::Success));
        }
    }
    let each = |time: Duration| time.as_secs_f64() * 1e6 / REQUESTS as f64;
    (each(deciding), each(started.elapsed()))
}

fn time_fingerprint(text: &str, bytes: usize) -> f64 {
    let json = messages("Be brief.", &text.repeat(bytes / text.len()));
    let (rounds, started) = ((100 << 20) / bytes, Instant::now());
    for _ in 0..rounds {
        black_box(Fingerprint::new(0, &[black_box(json.as_bytes())]));
    }
    started.elapsed().as_secs_f64() * 1e6 / rounds as f64
}

fn main() {
    println!("Microseconds     upstreams  decision  whole life");
    for &policy in PolicyKind::ALL {
        for upstreams in [10, 100, 1000] {
            let (decision, life) = time_requests(policy, upstreams);
            println!("{:<16}{upstreams:>10}{decision:>10.2}{life:>12.2}", format!("{policy:?}"));
        }
    }
    println!("\nFingerprint          bytes     prose  quoted code");
    for bytes in [1 << 10, 128 << 10, 10 << 20] {
        let prose =
            time_fingerprint(r"It was the best of times, it was the worst of times.\n", bytes);
        let code = time_fingerprint(r#"    print(row[\"name\"], file=sys.stderr)\n"#, bytes);
        println!("{bytes:>26}{prose:>10.2}{code:>13.2}");
    }
}
