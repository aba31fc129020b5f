//! What earlier releases stored.

use tcx_collateral::Bundle;

#[test]
fn a_bundle_of_version_1_opens_whole() {
    let bundle = Bundle::parse(include_bytes!("../../../tests/samples/host/collateral.json")).unwrap();
    let item = &bundle.items["amd/Milan/vcek"];
    assert_eq!((&item.certificates[0][..], &item.collateral[..]), (&[1, 2, 3][..], &[4, 5][..]));
    assert_eq!((item.fetched.0, item.expires.0), (1_798_500_000, 1_799_000_000));
}
