# goreleaser release --snapshot --clean
version: 2
project_name: moeckpt

builds:
  - main: ./cmd/moeckpt
    env: [CGO_ENABLED=0]
    targets: [linux_amd64_v1, linux_arm64_v8.0, darwin_arm64_v8.0]
    flags: [-trimpath]
    ldflags: ["-s -w -X main.version={{ .Version }}"]
    mod_timestamp: "{{ .CommitTimestamp }}"
    hooks:
      post: go run ./internal/wheel "{{ .Path }}" {{ .Os }} {{ .Arch }} {{ .Version }} dist

archives:
  - formats: [tar.gz]
    files: [LICENSE, README.md, docs]

checksum:
  name_template: checksums.txt
  extra_files:
    - glob: dist/*.whl

release:
  extra_files:
    - glob: dist/*.whl
