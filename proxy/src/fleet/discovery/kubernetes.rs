//! Discovery in Kubernetes: a Service stands for the pods in its EndpointSlices.

use std::{collections::BTreeMap, convert::Infallible, net::IpAddr, pin::pin, time::Duration};

use anyhow::{Context, bail};
use futures::{StreamExt, TryStreamExt};
use http::Uri;
use k8s_openapi::api::discovery::v1 as api;
use kube::{
    Api, Client, ResourceExt,
    runtime::watcher::{Config, Event, watcher},
};

use super::{DiscoveryResult, Endpoint};
use crate::config::BaseUrl;

const RETRY_AFTER: Duration = Duration::from_secs(2);
/// A rollout changes slices in bursts, and may move a pod from one to another.
const MAX_EVENT_BATCH: usize = 1024;

pub async fn watch(url: &BaseUrl, report: impl Fn(DiscoveryResult)) {
    loop {
        let Err(why) = watch_once(url, &report).await;
        let cause = why.root_cause().to_string();
        report(Err(format!("cannot watch the Service {}: {why}: {cause}", url.host)));
        tokio::time::sleep(RETRY_AFTER.mul_f64(rand::random_range(1.0..1.5))).await;
    }
}

async fn watch_once(
    url: &BaseUrl,
    report: &impl Fn(DiscoveryResult),
) -> anyhow::Result<Infallible> {
    let client = connect().await.context("no cluster access")?;
    let mut labels = url.host.split('.');
    let selector = format!("kubernetes.io/service-name={}", labels.next().unwrap_or(""));
    let api: Api<api::EndpointSlice> = match labels.next() {
        Some(namespace) => Api::namespaced(client, namespace),
        None => Api::default_namespaced(client),
    };
    let events = watcher(api, Config::default().labels(&selector));
    let mut batches = pin!(events.try_ready_chunks(MAX_EVENT_BATCH));
    let (mut slices, mut is_complete) = (BTreeMap::new(), false);
    while let Some(batch) = batches.next().await {
        for event in batch.map_err(|failed| failed.1).context("the API server")? {
            match event {
                Event::Init => (slices, is_complete) = (BTreeMap::new(), false),
                Event::InitDone => is_complete = true,
                Event::InitApply(slice) | Event::Apply(slice) => {
                    slices.insert(slice.name_any(), slice);
                }
                Event::Delete(slice) => {
                    slices.remove(&slice.name_any());
                }
            }
        }
        if is_complete {
            report(endpoints(slices.values(), url.port));
        }
    }
    bail!("the watch ended")
}

/// As in kubectl, `HTTPS_PROXY` does not apply to an API server on loopback, but `proxy-url` does.
async fn connect() -> anyhow::Result<Client> {
    let mut config = kube::Config::infer().await?;
    let host = config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
    if host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) {
        let variables = ["HTTPS_PROXY", "https_proxy"].map(std::env::var);
        let mut general = variables.iter().flatten().filter_map(|url| url.parse::<Uri>().ok());
        config.proxy_url.take_if(|proxy| general.any(|url| url == *proxy));
    }
    Ok(config.try_into()?)
}

fn endpoints<'a>(
    slices: impl Iterator<Item = &'a api::EndpointSlice>,
    wanted: u16,
) -> DiscoveryResult {
    let mut found = Vec::new();
    for slice in slices {
        for listed in &slice.endpoints {
            // Only a pod's first address is used, since Kubernetes gives the others no meaning.
            let ip = listed.addresses.first().map(|ip| ip.parse::<IpAddr>());
            let Some(Ok(ip)) = ip else { continue };
            found.push(Endpoint {
                address: (ip, port(slice, wanted)?).into(),
                withheld: why_withheld(listed),
                name: listed.target_ref.as_ref().and_then(|pod| pod.name.clone()),
            });
        }
    }
    // A dual-stack Service lists each pod once in each family.
    if found.iter().any(|endpoint| endpoint.address.is_ipv4()) {
        found.retain(|endpoint| endpoint.address.is_ipv4());
    }
    // Of two entries for one address, the one that is not withheld sorts first and is kept.
    found.sort();
    found.dedup_by_key(|endpoint| endpoint.address);
    Ok(found)
}

/// A slice holds the pods' ports, not the Service's, so the URL's port only picks among several.
fn port(slice: &api::EndpointSlice, wanted: u16) -> Result<u16, String> {
    let listed = slice.ports.iter().flatten();
    let ports: Vec<u16> = listed.filter_map(|p| p.port?.try_into().ok()).collect();
    match ports[..] {
        [only] => Ok(only),
        _ if ports.is_empty() || ports.contains(&wanted) => Ok(wanted),
        _ => Err(format!("the pods listen on {ports:?}; put one of these in `url`")),
    }
}

fn why_withheld(endpoint: &api::Endpoint) -> Option<String> {
    let conditions = endpoint.conditions.clone().unwrap_or_default();
    match (conditions.terminating, conditions.ready) {
        (Some(true), _) => Some("the pod is terminating".into()),
        (_, Some(false)) => Some("the pod is not ready".into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn slice(ports: &[u16], address: &str) -> api::EndpointSlice {
        let ports: Vec<Value> = ports.iter().map(|port| json!({"port": port})).collect();
        let endpoints = json!([{"addresses": [address]}]);
        let slice = json!({"addressType": "IPv4", "ports": ports, "endpoints": endpoints});
        serde_json::from_value(slice).unwrap()
    }

    #[test]
    fn a_pod_in_several_slices_counts_once() {
        let slices = ["10.0.0.1", "fd00::1", "10.0.0.1"].map(|ip| slice(&[8000], ip));
        let expected = Endpoint::at("10.0.0.1:8000".parse().unwrap());
        assert_eq!(endpoints(slices.iter(), 80).unwrap(), [expected]);
    }

    #[test]
    fn the_urls_port_picks_among_several() {
        let slice = slice(&[9000, 8000], "10.0.0.1");
        assert_eq!(port(&slice, 8000), Ok(8000));
        assert!(port(&slice, 80).unwrap_err().contains("[9000, 8000]"));
    }
}
