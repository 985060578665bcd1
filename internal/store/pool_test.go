package store

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
)

// filled returns files that have each been read once, so that the first no longer has a descriptor.
func filled(t *testing.T) []*File {
	t.Helper()
	pool, dir := NewPool(), t.TempDir()
	t.Cleanup(func() { pool.Close() })
	var files []*File
	for i := range 2 * maxBusy {
		path := filepath.Join(dir, fmt.Sprint(i))
		errWrite := os.WriteFile(path, []byte{byte(i)}, 0o666)
		file, err := pool.Open(path)
		if err != nil {
			t.Fatal(errWrite, err)
		}
		if _, err := file.ReadAt(make([]byte, 1), 0); err != nil {
			t.Fatal(err)
		}
		files = append(files, file)
	}
	return files
}

func TestFewDescriptorsServeManyFiles(t *testing.T) {
	files, open, data := filled(t), 0, make([]byte, 1)
	for i, file := range files {
		if _, err := file.ReadAt(data, 0); err != nil || data[0] != byte(i) {
			t.Fatalf("file %d: read %v, %v", i, data, err)
		}
	}
	for _, file := range files {
		if file.handle != nil {
			open++
		}
	}
	if open != maxIdle {
		t.Errorf("%d descriptors, want %d", open, maxIdle)
	}
}

func TestChangedFilesAreNotRead(t *testing.T) {
	files := filled(t)
	if err := errors.Join(os.Rename(files[2].Name(), files[0].Name()), os.Truncate(files[1].Name(), 0)); err != nil {
		t.Fatal(err)
	}
	for i, want := range []string{"was replaced", "shrank"} {
		if _, err := files[i].ReadAt(make([]byte, 1), 0); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestManyUsersTakeTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var served atomic.Int64
		files, finish := filled(t), make(chan struct{})
		for _, file := range files {
			go file.use(func(Reader) error { //nolint:errcheck,unparam // a failure shows in the count
				served.Add(1)
				<-finish
				return nil
			})
		}
		synctest.Wait()
		atOnce := served.Load()
		close(finish)
		if synctest.Wait(); atOnce != maxBusy || int(served.Load()) != len(files) {
			t.Errorf("%d users at once and %d in all, want %d and %d", atOnce, served.Load(), maxBusy, len(files))
		}
	})
}
