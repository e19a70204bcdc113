{{/*
The alerts that have a threshold: the text of rules.yml that holds it, and what takes its place.
rules.yml is no template, because Prometheus also reads it as it is.
*/}}
{{- define "gisagent.thresholds" -}}
GisagentIdleAllocation: {unit: ratio, replace: {"< 0.05": "< VALUE"}}
GisagentSamplesStale: {unit: seconds, replace: {"> 60 +": "> VALUE +"}}
GisagentXidApplication: {unit: seconds, replace: {"[15m]": "[VALUEs]", "< 15 * 60": "< VALUE"}}
GisagentDaemonVanished: {unit: seconds, replace: {"< 7200": "< VALUE"}}
{{- end -}}

{{/* Takes an alert, which it changes, and a threshold. */}}
{{- define "gisagent.setThreshold" -}}
{{- $rule := first . -}}
{{- $value := last . | float64 -}}
{{- $where := printf "prometheusRule.alerts.%s.threshold" $rule.alert -}}
{{- $all := include "gisagent.thresholds" . | fromYaml -}}
{{- $row := get $all $rule.alert -}}
{{- if not $row -}}
{{- fail (printf "%s: this alert has no threshold. Change its `for`, or see docs/alerts.md. These have one: %s." $where (keys $all | sortAlpha | join ", ")) -}}
{{- else if eq $row.unit "ratio" -}}
{{- if gt $value 1.0 -}}
{{- fail (printf "%s is a ratio from 0 to 1. For 10%%, give 0.1." $where) -}}
{{- end -}}
{{- else if or (lt $value 1.0) (ne $value (floor $value)) -}}
{{- fail (printf "%s is in seconds. Give a whole number above 0." $where) -}}
{{- else -}}
{{- $value = int64 $value -}}
{{- end -}}
{{- range $old, $new := $row.replace -}}
{{- $_ := set $rule "expr" (replace $old (replace "VALUE" (toString $value) $new) $rule.expr) -}}
{{- end -}}
{{- end -}}

{{/* rules.yml, with the site's changes. */}}
{{- define "gisagent.rules" -}}
{{- $values := .Values.prometheusRule -}}
{{- $url := printf "runbook_url: %s/" ($values.docsUrl | default "docs" | trimSuffix "/") -}}
{{- $spec := .Files.Get "files/rules.yml" | replace "runbook_url: docs/" $url | fromYaml -}}
{{- if not $spec.groups -}}
{{- fail "files/rules.yml is not the rules. It is a symbolic link: copy the chart with cp -rL." -}}
{{- end -}}
{{- $changes := $values.alerts | default dict -}}
{{- $names := list -}}
{{- range $group := $spec.groups -}}
  {{- $kept := list -}}
  {{- range $rule := $group.rules -}}
    {{- $names = append $names $rule.alert -}}
    {{- $change := get $changes ($rule.alert | default "") | default dict -}}
    {{- if hasKey $change "threshold" -}}
      {{- include "gisagent.setThreshold" (list $rule $change.threshold) -}}
    {{- end -}}
    {{- if hasKey $change "for" -}}
      {{- $for := toString $change.for -}}
      {{- $_ := set $rule "for" $for -}}
      {{- $_ := set $rule.annotations "summary" (replace "for an hour" (print "for " $for) $rule.annotations.summary) -}}
    {{- end -}}
    {{- with $change.severity -}}
      {{- $_ := set $rule.labels "severity" . -}}
    {{- end -}}
    {{- if dig "enabled" true $change -}}
      {{- $kept = append $kept $rule -}}
    {{- end -}}
  {{- end -}}
  {{- $_ := set $group "rules" $kept -}}
{{- end -}}
{{- range $name, $_ := $changes -}}
  {{- if not (has $name $names) -}}
    {{- fail (printf "prometheusRule.alerts: there is no alert %q. The alerts are %s." $name (compact $names | sortAlpha | join ", ")) -}}
  {{- end -}}
{{- end -}}
{{- toYaml $spec -}}
{{- end -}}
