package store

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"
)

func writing(text string, result error) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := io.WriteString(w, text)
		return errors.Join(err, result)
	}
}

func TestAFailedWriteLeavesTheOldFile(t *testing.T) {
	dir := t.TempDir()
	file, link := filepath.Join(dir, "file"), filepath.Join(dir, "link")
	if err := errors.Join(WriteFile(file, writing("old", nil)), os.Chmod(file, 0o640), os.Symlink("file", link)); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		result error
		want   string
	}{{io.ErrShortWrite, "old"}, {nil, "new"}} {
		if err := WriteFile(link, writing("new", c.result)); !errors.Is(err, c.result) {
			t.Fatalf("got %v, want %v", err, c.result)
		}
		data, _ := os.ReadFile(file)
		entries, _ := os.ReadDir(dir)
		if info, err := os.Stat(file); err != nil || string(data) != c.want || len(entries) != 2 || info.Mode().Perm() != 0o640 {
			t.Errorf("after %v: %q among %v, with %v, %v", c.result, data, entries, info, err)
		}
	}
	if err := WriteFile(os.DevNull, writing("new", nil)); err != nil {
		t.Error(err)
	}
}

func TestSame(t *testing.T) {
	t.Chdir(t.TempDir())
	if err := errors.Join(os.MkdirAll("a/b", 0o777), os.Symlink("a/b", "link"), os.WriteFile("x", nil, 0o666), os.Link("x", "y")); err != nil {
		t.Fatal(err)
	}
	for pair, want := range map[[2]string]bool{
		{"x", "y"}: true, {"new", "./new"}: true, {"link/../new", "a/new"}: true,
		{"link/../new", "new"}: false, {"x", "new"}: false, {"", ""}: false,
	} {
		if got := Same(pair[0], pair[1]); got != want {
			t.Errorf("%q: got %v", pair, got)
		}
	}
}
