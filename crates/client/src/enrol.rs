//! Trading a one-time token for certificates.

use tcx_pki::{Domain, Result, SigningKey, Token};
use tcx_proto::deploy::{EnrolRequest, Enrolment};
use tcx_transport::ask;

use crate::deploy::{WHO, dial};

pub(crate) async fn enrol(token: &Token, key: &SigningKey, as_host: bool) -> Result<(Domain, Enrolment)> {
    let (mut deploy, session) = dial(&token.address, token.domain, None).await?;
    let request = EnrolRequest {
        token: Some((&token.secret).into()),
        key: key.public().0.into(),
        proof: key.sign(Token::PROOF_KIND, &session.binding),
        as_host,
    };
    let enrolment = ask(WHO, deploy.rpc.enrol(request)).await?;
    Ok((deploy.domain, enrolment))
}
