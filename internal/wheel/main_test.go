package main

import (
	"archive/zip"
	"io/fs"
	"os"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
)

func TestVersionsAreSpelledForPython(t *testing.T) {
	for version, want := range map[string]string{
		"1.2.3": "1.2.3", "v1.2.3-rc.1": "1.2.3rc1", "1.2.3-beta2": "1.2.3b2", "0.0.0-SNAPSHOT-0123abc": "0.0.0+g0123abc", "nightly": "",
	} {
		if got, err := pythonVersion(version); got != want || (err != nil) != (want == "") {
			t.Errorf("%s: got %q, %v; want %q", version, got, err, want)
		}
	}
}

func TestTheBinaryIsAnExecutableScript(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, name := range []string{"built", "README.md", "LICENSE"} {
		must.Do(os.WriteFile(name, []byte("abc"), 0o666))
	}
	must.OK(t, run([]string{"built", "darwin", "arm64", "1.2.3", "."}))
	wheel := must.Get(zip.OpenReader("moeckpt-1.2.3-py3-none-macosx_12_0_arm64.whl"))
	defer wheel.Close()
	const script = "moeckpt-1.2.3.data/scripts/moeckpt"
	if first := wheel.File[0]; first.Name != script || first.Mode() != 0o755 {
		t.Errorf("%s has the mode %v", first.Name, first.Mode())
	}
	record := string(must.Get(fs.ReadFile(wheel, "moeckpt-1.2.3.dist-info/RECORD")))
	if !strings.HasPrefix(record, script+",sha256=ungWv48Bz-pBQUDeXa4iI7ADYaOWF3qctBD_YfIAFa0,3\n") || strings.Count(record, "\n") != len(wheel.File) {
		t.Errorf("RECORD is\n%s", record)
	}
}
