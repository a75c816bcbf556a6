//! A certificate authority that exists only in memory.

use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::SecurityError;

/// Signs certificates for as long as it is kept.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// In PEM.
pub struct Issued {
    /// For a server and for a client.
    pub cert: String,
    /// Its private key.
    pub key: String,
}

impl From<rcgen::Error> for SecurityError {
    fn from(error: rcgen::Error) -> Self {
        Self(format!("cannot make a certificate: {error}"))
    }
}

impl Authority {
    /// With a new key.
    pub fn new() -> Result<Self, SecurityError> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.distinguished_name.push(DnType::CommonName, "Tandem CA");
        Ok(Self(CertifiedIssuer::self_signed(params, KeyPair::generate()?)?))
    }

    /// Its own certificate.
    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// For these DNS names and IP addresses.
    pub fn issue(&self, names: &[&str]) -> Result<Issued, SecurityError> {
        let names = Vec::from_iter(names.iter().map(ToString::to_string));
        let mut params = CertificateParams::new(names)?;
        let key = KeyPair::generate()?;
        params.extended_key_usages = vec![ServerAuth, ClientAuth];
        Ok(Issued { cert: params.signed_by(&key, &self.0)?.pem(), key: key.serialize_pem() })
    }
}
