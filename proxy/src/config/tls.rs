//! Certificates, read with the configuration so that `check` and a reload catch a bad one.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use plimsoll_settings::Table;
use rustls::{
    RootCertStore,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};

/// The certificate and key of the public port.
#[derive(Debug, Clone)]
pub struct TlsConfig {
    pub certified: Arc<CertifiedKey>,
}

impl TlsConfig {
    pub(super) fn read(table: &mut Table, wanted: bool) -> Option<Self> {
        if wanted {
            table.expect("cert");
            table.expect("key");
        }
        let chain = table.file("cert", |path| certificates(&path));
        let private = table.file("key", |path| {
            PrivateKeyDer::from_pem_file(&path)
                .map_err(|why| format!("no PEM private key in {}: {why}", path.display()))
        });
        let (chain, private) = chain.zip(private)?;
        let certified = CertifiedKey::from_der(chain, private, &aws_lc_rs::default_provider())
            .map_err(|why| table.mistake("key", format!("does not go with `cert`: {why}")));
        Some(Self { certified: Arc::new(certified.ok()?) })
    }
}

/// The certificates that vouch for an upstream, in place of the system's.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct CaCertificates(pub Vec<CertificateDer<'static>>);

impl CaCertificates {
    pub(super) fn read(path: PathBuf) -> Result<Self, String> {
        let roots = certificates(&path)?;
        for root in &roots {
            let added = RootCertStore::empty().add(root.clone());
            added.map_err(|why| format!("{}: {why}", path.display()))?;
        }
        Ok(Self(roots))
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => Err(format!("no PEM certificate in {}", path.display())),
        Ok(found) => Ok(found),
        Err(why) => Err(format!("cannot read {}: {why}", path.display())),
    }
}
