{{- /*
A template, because Helm never upgrades what is in a chart's crds/ folder.
Kept on uninstall, because deleting a CRD deletes every pipeline.
*/ -}}
{{- if .Values.crd.install }}
{{- $crd := .Files.Get "files/omnipipelines.yaml" | fromYaml }}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false,Prune=false" }}
{{- $_ := set $crd.metadata "annotations" $keep }}
{{- toYaml $crd }}
{{- end }}
