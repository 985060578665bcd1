package manifest

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// version1 must open whole in every later release.
const version1 = `{
  "format_version": 1,
  "layout": "megatron",
  "config": "moeckpt/config.json",
  "carried": "moeckpt/carried.safetensors",
  "assets": "moeckpt/assets",
  "marker": "latest_checkpointed_iteration.txt",
  "files": [{"path": "latest_checkpointed_iteration.txt", "size": 7, "crc32": "09e47031"}]
}`

func TestVersion1(t *testing.T) {
	got, err := Parse([]byte(version1))
	want := &Manifest{
		Version: 1, Layout: "megatron", Config: "moeckpt/config.json", Carried: "moeckpt/carried.safetensors", Assets: "moeckpt/assets",
		Marker: "latest_checkpointed_iteration.txt", Files: []File{{"latest_checkpointed_iteration.txt", 7, 0x09e47031}},
	}
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		t.Fatal(err, diff)
	}
}

func TestRefusals(t *testing.T) {
	for text, want := range map[string]string{
		`{"format_version": 2, "files": 7}`:                                         "reads version 1",
		`{"format_version": 1, "carried": "../x"}`:                                  "leads outside",
		`{"format_version": 1, "files": [{"path": "/etc/x"}]}`:                      "leads outside",
		`{"format_version": 1, "files": [null]}`:                                    "leads outside",
		`{"format_version": 1, "note": [` + strings.Repeat("1,", maxValues) + "1]}": "past the limit",
		strings.Repeat("[", 1<<20):                                                  "depth",
	} {
		if _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60s: got %v, want %q", text, err, want)
		}
	}
}

func TestNothingIsWrittenThatCannotBeRead(t *testing.T) {
	if _, err := (Manifest{Rules: strings.Repeat(",", maxValues)}).Encode(); err == nil {
		t.Error("a manifest past the limit was encoded")
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(version1))
	f.Add([]byte("\ufeff" + `{"format_version": 1, "note": {"a": [1]}, "files": []}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := Parse(data)
		if err != nil {
			return
		}
		for _, file := range m.Files {
			if !filepath.IsLocal(file.Path) {
				t.Errorf("accepted the path %q", file.Path)
			}
		}
		if encoded, err := m.Encode(); err != nil {
			t.Error(err)
		} else if _, err := Parse(encoded); err != nil {
			t.Error(err)
		}
	})
}
