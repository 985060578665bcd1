package store_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
)

func TestRunsAreReadAndObservedOnce(t *testing.T) {
	const offset, length, pitch, count = 3, 5, 12, 2*store.RunsAtOnce + 7
	content, path := make([]byte, offset+(count-1)*pitch+length), filepath.Join(t.TempDir(), "file")
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	must.OK(t, os.WriteFile(path, content, 0o666))
	pool := store.NewPool()
	defer pool.Close()
	file, err := pool.Open(path)
	must.OK(t, err)

	var want, observed []byte
	for run := range count {
		want = append(want, content[offset+run*pitch:][:length]...)
	}
	file.Observe = func(read store.Runs) {
		if next := int64(offset + len(observed)/length*pitch); read.Offset != next {
			t.Errorf("observed runs from %d, want %d", read.Offset, next)
		}
		observed = append(observed, read.Data...)
	}
	runs := store.Runs{Offset: offset, Length: length, Pitch: pitch, Data: make([]byte, count*length)}
	must.OK(t, file.ReadRuns(runs))
	if !bytes.Equal(runs.Data, want) || !bytes.Equal(observed, want) {
		t.Error("the runs that were read or observed differ from the file's")
	}

	file.Observe = nil
	must.OK(t, os.Truncate(path, file.Size()-1))
	if err := file.ReadRuns(runs); !errors.Is(err, store.ErrChanged) {
		t.Errorf("reading a file that has shrunk: %v", err)
	}
}
