package store

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestPathsResolveAsTheSystemDoes(t *testing.T) {
	root := Real(t.TempDir())
	t.Chdir(root)
	err := errors.Join(os.MkdirAll("far/deep/inner", 0o777), os.WriteFile("far/blob", nil, 0o666),
		os.Symlink("far/deep", "link"), os.Symlink("far/blob", "file"), os.Link("far/blob", "hard"))
	if err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]string{
		"link/inner/":           "link/inner",
		"link/../new":           "far/new",
		"link/inner/../..":      "far",
		"link/./../../link/..":  "far",
		root + "//link/../blob": root + "/far/blob",
		"s3://bucket//a/../b/":  "s3://bucket/b",
		"../a..b":               "../a..b",
		"file/..":               ".", // the directory that holds the name
	} {
		if got := Clean(path); got != want {
			t.Errorf("Clean(%q) = %q, want %q", path, got, want)
		}
	}
	if !Same("file", "hard") || !Same("link/..", "far") || Same("link/..", ".") {
		t.Error("Same does not compare by identity")
	}
	t.Chdir(filepath.Join(root, "link")) // This sets $PWD, as a shell does.
	if got, want := Real("../new/out"), root+"/far/new/out"; got != want {
		t.Errorf("Real = %q, want %q", got, want)
	}
}
