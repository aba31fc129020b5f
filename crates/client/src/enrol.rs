//! Trading a one-time token for certificates.

use tcx_pki::{Domain, Name, Result, SigningKey, Token};
use tcx_proto::deploy::{EnrolRequest, Enrolment};
use tcx_transport::ask;

use crate::deploy::{WHO, dial};

pub(crate) async fn enrol(
    token: &Token,
    key: &SigningKey,
    as_host: bool,
    name: Option<&Name>,
) -> Result<(Domain, Enrolment)> {
    let (mut deploy, session) = dial(&token.address, token.domain, None).await?;
    let request = EnrolRequest {
        token: Some((&token.secret).into()),
        key: key.public().0.into(),
        proof: key.sign(Token::PROOF_KIND, &session.binding),
        as_host,
        name: name.map(Name::to_string).unwrap_or_default(),
    };
    let enrolment = ask(WHO, deploy.rpc.enrol(request)).await?;
    Ok((deploy.domain, enrolment))
}
