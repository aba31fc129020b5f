//! Getting certificates: for a one-time token, or for those that one has.

use tcx_pki::{Credential, Domain, Name, Result, SigningKey, Token};
use tcx_proto::deploy::{EnrolRequest, Enrolment, ReissueRequest};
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

/// For `key`, which retires `own`'s if it is another.
pub(crate) async fn reissue(address: &str, own: &Credential, key: &SigningKey) -> Result<Enrolment> {
    let (mut deploy, session) = dial(address, own.domain.id(), Some(own)).await?;
    let request =
        ReissueRequest { key: key.public().0.into(), proof: key.sign(Token::PROOF_KIND, &session.binding) };
    ask(WHO, deploy.members.reissue(request)).await
}
