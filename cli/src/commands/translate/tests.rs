use serde_json::{Value, json};

use super::*;

const INTERFACE: &str = "69528db6eb31577a8c3668f9faa081f6";
const AFU: &str = "f7df405cbd7acf7222f144b0b93acd18";
const POD: &str = "\
kind: Pod
spec:
  containers:
  - name: app
    resources:
      limits:
        cpu: 1
        fpga.intel.com/nlb3: 1
";

fn mapping(afu: &str) -> String {
    format!(
        "kind: AcceleratorFunction\nmetadata: {{name: nlb3}}\nspec:\n  mode: region\n  interfaceId: {INTERFACE}\n  afuId: {afu}\n"
    )
}

fn manifest(name: &str, text: &str) -> Result<Manifest> {
    Manifest::parse(name.into(), text.as_bytes())
}

fn translate_with(workload: &str, mappings_file: &str) -> Result<Vec<Value>> {
    let mut mappings = Mappings::default();
    mappings.add(&manifest("mappings", mappings_file)?)?;
    let mut translator = Translator::new(mappings, Vocabulary::default(), None);
    manifest("workload", workload)?.documents()?.iter().map(|object| translator.object(object)).collect()
}

fn translate(workload: &str) -> Result<Vec<Value>> {
    translate_with(workload, &mapping(AFU))
}

fn pod() -> Value {
    serde_saphyr::from_str(POD).unwrap()
}

#[test]
fn a_pod_gets_its_region_however_the_file_was_written() {
    let clean = translate(POD).unwrap();
    let limits = json!({"cpu": "1", format!("fpga.intel.com/region-{INTERFACE}"): "1"});
    assert_eq!(clean[0]["spec"]["containers"][0]["resources"]["limits"], limits);
    for workload in [
        format!("# comment\n---\n---\n{POD}---\n# the end\n"),
        POD.replace(": 1", ": \"1\" # one"),
        POD.replace("nlb3: 1", "nlb3: 1.0"),
        POD.replace("  - name: app", "  - <<: {name: app}"),
        format!("{:#}", pod()).replace("  ", "\t"),
    ] {
        assert_eq!(translate(&workload).unwrap(), clean, "{workload}");
    }
}

#[test]
fn an_id_means_the_same_in_capitals_with_hyphens_or_as_bare_digits() {
    for (written, meant) in [
        ("F7DF405C-BD7A-CF72-22F1-44B0B93ACD18", AFU),
        ("00000000000000000000000000000017", "00000000000000000000000000000017"),
        ("12345678901234567890123456789012", "12345678901234567890123456789012"),
        ("1234567890123456789012345678e012", "1234567890123456789012345678e012"),
        ("1234e678901234567890123456789012", "1234e678901234567890123456789012"),
        ("0b000000000000000000000000000011", "0b000000000000000000000000000011"),
    ] {
        let pod = &translate_with(POD, &format!("# é\n{}", mapping(written))).unwrap()[0];
        assert_eq!(pod["spec"]["containers"][0]["env"][1], json!({"name": "FPGA_AFU_1", "value": meant}));
    }
}

#[test]
fn templates_are_found_in_any_kind_and_other_objects_pass_through() {
    let objects = |pod: &Value| {
        let template = json!({"spec": pod["spec"]});
        json!({"kind": "List", "items": [
            {"kind": "Deployment", "spec": {"template": template}},
            {"kind": "CronJob", "spec": {"jobTemplate": {"spec": {"template": template}}}},
            {"kind": "Training", "spec": {"roles": [{"template": template}, {"template": template}]}},
            {"kind": "PodList", "items": [template]},
            {"kind": "Service", "spec": {"ports": [{"port": 80}]}},
        ]})
    };
    assert_eq!(translate(&objects(&pod()).to_string()).unwrap(), [objects(&translate(POD).unwrap()[0])]);
}

#[test]
fn an_error_names_the_file_the_line_and_the_cause() {
    for (workload, start) in [
        (POD.replace("nlb3", "nlb4"), "workload:8: container \"app\" cannot have fpga.intel.com/nlb4"),
        (POD.replace("cpu: 1", "cpu: [1]"), "workload:7: spec.containers[0].resources.limits.cpu: invalid type"),
        (POD.replace("cpu: 1", "cpu: *one"), "workload:7: reference to unknown value"),
        (POD.replace("containers", "container"), "workload:2: the pod has no containers"),
        (format!("{POD}---\nspec: {{}}"), "workload:10: the object has no kind"),
        (POD.replace("kind: Pod", "apiVersion: v1\nkind: pod"), "workload:2: kind \"pod\" has no containers"),
        (format!("[{}]", "-,".repeat(33)), "workload:1: plain scalar cannot start with '-'"),
        ("just words".into(), "workload:1: expected a Kubernetes object"),
        ("# nothing\n---\n".into(), "workload: the file holds no object"),
    ] {
        let error = translate(&workload).unwrap_err().to_string();
        assert!(error.starts_with(start), "{error}");
    }
}

#[test]
fn nesting_past_the_limit_is_refused_in_plain_words() {
    let deep = "[".repeat(65) + &"]".repeat(65);
    // The plugin reads on its main thread, which has four times the stack of a test's.
    let reader =
        std::thread::Builder::new().stack_size(8 << 20).spawn(move || translate(&deep).unwrap_err().to_string());
    assert_eq!(reader.unwrap().join().unwrap(), "workload:1: it is nested deeper than the limit of 64 levels");
}

#[test]
fn a_mapping_serves_its_own_namespace_or_without_one_the_workloads() {
    let in_team_a = mapping(AFU).replace("name: nlb3", "name: nlb3, namespace: team-a");
    let pod_in_team_a = format!("metadata: {{namespace: team-a}}\n{POD}");
    assert!(translate_with(&pod_in_team_a, &in_team_a).is_ok() && translate(&pod_in_team_a).is_ok());
    assert!(translate_with(POD, &in_team_a).unwrap_err().to_string().contains("in namespace \"default\""));
}

#[test]
fn an_invalid_mapping_is_reported_and_takes_no_other_down() {
    let file = format!("{}---\n{}", mapping(AFU), mapping("xyz").replace("nlb3", "other"));
    let mut mappings = Mappings::default();
    mappings.add(&manifest("mappings", &file).unwrap()).unwrap();
    assert!(mappings.warnings[0].starts_with("mappings:8: AFU ID \"xyz\" must be"), "{:?}", mappings.warnings);
    assert_eq!(mappings.names("default").unwrap().table.len(), 1);
}

#[test]
fn two_meanings_for_one_name_are_refused() {
    let error = translate_with(POD, &format!("{}---\n{}", mapping(AFU), mapping(INTERFACE))).unwrap_err();
    assert_eq!(error.to_string(), "mappings:8: AcceleratorFunction nlb3 differs from the one at mappings:1");
}

#[test]
fn values_survive_the_way_through_yaml() {
    let file = "kind: ConfigMap\nmode: 0644\ndata: ['yes', 'n', '0644', '1e3', '', 'null', '1_0', \"a\\n b\\n\"]";
    let objects = translate(&format!("{file}\n---\n{POD}")).unwrap();
    assert_eq!(objects[0]["mode"], 420);
    assert_eq!(translate(&output::documents(&objects).unwrap()).unwrap(), objects);
}

#[test]
fn a_no_break_space_is_pointed_out() {
    let error = translate(&POD.replace("kind: ", "kind:\u{a0}")).unwrap_err().to_string();
    assert!(error.contains("line 1 has a no-break space"), "{error}");
}

fn resource_given(mappings: &str) -> Result<String> {
    let pod = &translate_with(POD, mappings)?[0];
    let mut limits = pod["spec"]["containers"][0]["resources"]["limits"].as_object().into_iter().flatten();
    Ok(limits.find(|(name, _)| *name != "cpu").map(|(name, _)| name.clone()).unwrap_or_default())
}

#[test]
fn a_catalog_serves_only_its_members_and_only_where_it_is_bound() {
    let alias =
        "kind: FpgaAlias\nmetadata: {name: nlb3, namespace: library, labels: {tier: a}}\nspec: {resource: amd.com/u30}";
    let catalog =
        "kind: FpgaCatalog\nmetadata: {name: c}\nspec: {sourceNamespace: library, selector: {matchLabels: {tier: a}}}";
    let all = [alias, catalog, "kind: FpgaCatalogBinding\nmetadata: {name: c}\nspec: {catalog: c}"].join("\n---\n");
    assert_eq!(resource_given(&all).unwrap(), "amd.com/u30");
    assert!(resource_given(&all.replacen("tier: a", "tier: b", 1)).is_err());
    assert!(resource_given(&[alias, catalog].join("\n---\n")).is_err());
    assert!(resource_given(&format!("{all}\n---\n{}", mapping(AFU))).unwrap().ends_with(INTERFACE));
}

#[test]
fn a_bitstream_counts_once_it_has_a_status() {
    let digest = format!("sha256:{}", "ab".repeat(32));
    let mut bitstream = json!({"kind": "Bitstream", "metadata": {"name": "nlb3"}, "spec": {"image": "r.test/a:1"}});
    assert!(resource_given(&bitstream.to_string()).is_err());
    bitstream["status"] = json!({"digest": digest, "resolvedImage": "", "format": "GBS", "interfaceId": INTERFACE, "afuId": AFU, "size": 1});
    assert!(translate_with(POD, &bitstream.to_string()).unwrap()[0].to_string().contains(&digest));
}

#[test]
fn a_v1_function_takes_the_interface_of_its_region_and_answers_to_the_older_name() {
    let v1 = |kind, name, spec| json!({"apiVersion": "fpga.intel.com/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let items = [
        v1("AcceleratorFunction", "arria10-nlb3", json!({"afuId": AFU})),
        v1("FpgaRegion", "arria10", json!({"interfaceId": INTERFACE})),
    ];
    let mut mappings = Mappings::new(LegacyMode::Orchestrated);
    mappings.add(&manifest("mappings", &json!({"kind": "List", "items": items}).to_string()).unwrap()).unwrap();
    let mut translator = Translator::new(mappings, Vocabulary { legacy_names: true, ..Vocabulary::default() }, None);
    let workload = manifest("workload", &POD.replace("fpga.intel.com/", "intel.com/fpga-arria10-")).unwrap();
    assert_eq!([translator.object(&workload.documents().unwrap()[0]).unwrap()], *translate(POD).unwrap());
}

#[test]
fn a_choice_becomes_a_claim_with_dra_and_is_refused_without() {
    let translate = |pod_api, workload: &str| {
        let choice = "kind: FpgaChoice\nmetadata: {name: any}\nspec: {anyOf: [nlb3]}";
        let mut mappings = Mappings::default();
        mappings.add(&manifest("mappings", &format!("{}---\n{choice}", mapping(AFU)))?)?;
        let mut translator = Translator::new(mappings, Vocabulary::default(), None);
        translator.pod_api = pod_api;
        translator.object(&manifest("workload", workload)?.documents()?[0])
    };
    let has_claim = |pod_api, workload: &str| {
        let pod = translate(Some(pod_api), workload).unwrap();
        pod["spec"]["resourceClaims"].is_array() && pod["metadata"]["labels"]["gatefold.dev/claims"] == "true"
    };
    let choosing = POD.replace("nlb3", "any");
    let annotated = |api| format!("{POD}metadata: {{annotations: {{gatefold.dev/api: {api}}}}}");
    assert!(has_claim(Api::DevicePlugin, &choosing) && has_claim(Api::DevicePlugin, &annotated("dra")));
    assert!(has_claim(Api::Dra, POD) && !has_claim(Api::DevicePlugin, POD));
    assert!(translate(None, &choosing).unwrap_err().to_string().ends_with("give --pod-api"));
    assert!(translate(Some(Api::Dra), &annotated("both")).unwrap_err().to_string().contains("must be dra or"));
}
