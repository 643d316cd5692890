//! AWS Signature Version 4. The guest signs with a placeholder, and the gate signs again with the key,
//! for the region, service and headers that the guest chose.

use crate::{
    buffer::{MAX_HELD, Room},
    http::Body,
};
use aws_credential_types::Credentials;
use aws_lc_rs::digest::{SHA256, digest};
use aws_sigv4::{
    http_request::{
        PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, UriPathNormalizationMode, sign,
    },
    sign::v4::SigningParams,
};
use coppice_policy::Denial;
use hyper::{
    Request,
    header::{AUTHORIZATION, HOST, TRANSFER_ENCODING},
};
use std::{error::Error, time::SystemTime};

pub struct Plan {
    region: String,
    service: String,
    headers: Vec<String>,
    payload: String,
}

impl Plan {
    /// `None` if the client did not sign the request, as for a public object or a presigned URL.
    pub async fn read(request: &mut Request<Body>, room: &Room) -> Result<Option<Plan>, Denial> {
        let Some(authorization) = request.headers().get(AUTHORIZATION) else { return Ok(None) };
        let parts = authorization.to_str().ok().and_then(parse);
        let (region, service, headers) = parts.ok_or(Denial::SignatureUnsupported)?;
        let payload = match request.headers().get("x-amz-content-sha256").map(|it| it.to_str()) {
            // Each chunk of such a body has a signature of its own.
            Some(Ok(stated)) if !stated.starts_with("STREAMING-AWS4") => stated.into(),
            Some(_) => return Err(Denial::SignatureUnsupported),
            None => {
                // S3's clients state the hash, so theirs stream.
                let bytes =
                    room.gather(request.body_mut(), MAX_HELD).await.ok_or(Denial::SignatureUnsupported)?;
                request.headers_mut().remove(TRANSFER_ENCODING);
                hex::encode(digest(&SHA256, &bytes))
            }
        };
        Ok(Some(Plan { region, service, headers, payload }))
    }

    /// These services hand out keys, which would then be in the guest.
    pub fn could_mint_keys(&self) -> bool {
        ["sts", "iam"].iter().any(|name| name.eq_ignore_ascii_case(&self.service))
    }

    pub fn sign(&self, key: &Credentials, request: &mut Request<Body>) -> Result<(), Box<dyn Error>> {
        for name in ["authorization", "x-amz-date", "x-amz-security-token"] {
            request.headers_mut().remove(name);
        }
        let mut settings = SigningSettings::default();
        // S3 signs a path as it is sent. Other services encode it once more.
        if self.service == "s3" || self.service.starts_with("s3-") || self.service == "s3express" {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        }
        let identity = key.clone().into();
        let parameters =
            SigningParams::builder().identity(&identity).region(&self.region).name(&self.service);
        let parameters = parameters.time(SystemTime::now()).settings(settings).build()?.into();

        let is_signed = |name: &str| name == HOST || self.headers.iter().any(|own| own == name);
        let signed = request.headers().iter().filter(|(name, _)| is_signed(name.as_str()));
        let signed = signed.map(|(name, value)| Ok((name.as_str(), str::from_utf8(value.as_bytes())?)));
        let signed = signed.collect::<Result<Vec<_>, Box<dyn Error>>>()?;
        let (uri, body) = (request.uri().to_string(), SignableBody::Precomputed(self.payload.clone()));
        let signable = SignableRequest::new(request.method().as_str(), uri, signed.into_iter(), body)?;
        sign(signable, &parameters)?.into_parts().0.apply_to_request_http1x(request);
        Ok(())
    }
}

/// It copies each piece, since one of a single byte can keep a whole buffer alive.
/// The region, service and signed headers of `AWS4-HMAC-SHA256 Credential=ID/DATE/REGION/SERVICE/aws4_request, …`.
fn parse(authorization: &str) -> Option<(String, String, Vec<String>)> {
    let fields = authorization.strip_prefix("AWS4-HMAC-SHA256 ")?;
    let field = |name| fields.split(',').find_map(|field| field.trim().strip_prefix(name));
    let mut scope = field("Credential=")?.rsplit('/').skip(1);
    let (service, region) = (scope.next()?, scope.next()?);
    Some((
        region.into(),
        service.into(),
        field("SignedHeaders=")?.split(';').take(256).map(String::from).collect(),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::whole;

    async fn plan(headers: &[(&str, &str)]) -> Result<Option<String>, Denial> {
        let request =
            headers.iter().fold(Request::post("/"), |request, (name, value)| request.header(*name, *value));
        let room = Room::default();
        let plan = Plan::read(&mut request.body(whole("abc")).unwrap(), &room).await?;
        Ok(plan.map(|it| format!("{} {} {:.16}", it.region, it.service, it.payload)))
    }

    #[tokio::test]
    async fn each_kind_of_payload_is_taken_or_refused() {
        let signed = (
            "authorization",
            "AWS4-HMAC-SHA256 Credential=x/20300101/eu-west-1/sts/aws4_request,SignedHeaders=host",
        );
        let stated = |payload| [signed, ("x-amz-content-sha256", payload)];
        assert_eq!(plan(&[]).await, Ok(None));
        assert_eq!(plan(&[signed]).await, Ok(Some("eu-west-1 sts ba7816bf8f01cfea".into())));
        assert_eq!(
            plan(&stated("UNSIGNED-PAYLOAD")).await,
            Ok(Some("eu-west-1 sts UNSIGNED-PAYLOAD".into()))
        );
        assert_eq!(
            plan(&stated("STREAMING-AWS4-HMAC-SHA256-PAYLOAD")).await,
            Err(Denial::SignatureUnsupported)
        );
        assert_eq!(
            plan(&[("authorization", "AWS4-ECDSA-P256-SHA256 x")]).await,
            Err(Denial::SignatureUnsupported)
        );
    }
}
