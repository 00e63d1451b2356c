//! `plimsoll check`.

use std::path::PathBuf;

use plimsoll_proxy::config::ConfigSource;

#[derive(clap::Args)]
pub struct Args {
    /// A proxy's TOML file, or a replica's (one that sets `model`)
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
}

pub fn run(Args { config }: Args) -> anyhow::Result<()> {
    #[cfg(feature = "replica")]
    if plimsoll_settings::has_key(&config, "model")
        && !plimsoll_settings::has_key(&config, "upstream")
    {
        plimsoll_replica::check(&config)?;
        println!("valid: a replica");
        return Ok(());
    }
    let source = ConfigSource { config: Some(config), ..ConfigSource::default() };
    let loaded = source.load()?;
    println!("valid: a proxy on {} for", loaded.listen);
    for upstream in &loaded.upstreams {
        println!("  {}", upstream.url);
    }
    Ok(())
}
