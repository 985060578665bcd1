// Package storetest holds what every store must do, and the stores that tests use: one in memory, a
// FUSE mount, and a wrapper that injects faults.
package storetest

import (
	"errors"
	"io"
	"io/fs"
	"maps"
	"math"
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
)

// Run tests a store. newDir returns the path of an empty directory in it, into which files can be written.
func Run(t *testing.T, newDir func(t *testing.T) string) {
	for name, test := range map[string]func(*testing.T, string){
		"files": testFiles, "versions": testVersions, "locks": testLocks, "records": testRecords,
		"publishing": testPublishing, "replacing": testReplacing,
	} {
		t.Run(name, func(t *testing.T) { test(t, newDir(t)) })
	}
}

// Put writes a file.
func Put(path, text string) error {
	return store.WriteFile(path, func(w io.Writer) error {
		_, err := io.WriteString(w, text)
		return err
	})
}

// Contents returns the files below a directory by name, without any staging.
func Contents(dir string) map[string]string {
	found := map[string]string{}
	_ = store.Walk(dir, func(name string, entry fs.DirEntry) error { // An absent directory has none.
		if name == store.InsideStaging {
			return fs.SkipDir
		} else if !entry.IsDir() {
			found[name] = string(must.Get(store.ReadFile(store.Join(dir, name), math.MaxInt64)))
		}
		return nil
	})
	return found
}

func want(t *testing.T, holds bool, what string) {
	t.Helper()
	if !holds {
		t.Fatal("want: " + what)
	}
}

func errorOf(_ any, err error) error { return err }

func testFiles(t *testing.T, dir string) {
	a, missing := store.Join(dir, "a"), store.Join(dir, "missing")
	must.OK(t, errors.Join(Put(store.Join(dir, "b"), ""), Put(a, "old"), Put(a, "hello")))
	err := store.WriteFile(a, func(w io.Writer) error { return errors.Join(errorOf(io.WriteString(w, "half")), io.ErrShortWrite) })
	want(t, errors.Is(err, io.ErrShortWrite) && maps.Equal(Contents(dir), map[string]string{"a": "hello", "b": ""}), "a failed write changes nothing")
	want(t, slices.Equal(store.Names(dir), []string{"a", "b"}) && store.IsDir(dir), "a sorted listing")
	info := must.Get(store.Stat(a))
	want(t, info.Name() == "a" && info.Size() == 5 && info.Mode().IsRegular(), "a file's name, size and type")
	want(t, string(must.Get(store.ReadFile(a, 2))) == "he", "a read stops at its limit")
	for _, err := range []error{errorOf(store.Stat(missing)), errorOf(store.List(missing)), errorOf(store.VersionOf(missing)), errorOf(store.ReadFile(missing, 1))} {
		want(t, errors.Is(err, fs.ErrNotExist), "a missing path is fs.ErrNotExist")
	}
	want(t, errorOf(store.VersionOf(dir)) != nil, "a directory has no version")

	pool, data := store.NewPool(), make([]byte, 3)
	defer pool.Close()
	file := must.Get(pool.Open(a))
	want(t, must.Get(file.ReadAt(data, 1)) == 3 && string(data) == "ell", "a range")
	n, err := file.ReadAt(data, 4)
	want(t, n == 1 && errors.Is(err, io.EOF), "io.EOF past the end")
}

func testVersions(t *testing.T, dir string) {
	a, b := store.Join(dir, "a"), store.Join(dir, "b")
	must.OK(t, errors.Join(Put(a, "one"), Put(b, "one")))
	pool := store.NewPool()
	defer pool.Close()
	file := must.Get(pool.Open(a))
	want(t, file.Size() == 3 && file.Version() == must.Get(store.VersionOf(a)), "a steady version")
	want(t, file.Version() != must.Get(store.VersionOf(b)), "a copy has another version")
	must.OK(t, Put(a, "two"))
	want(t, file.Version().Tag != must.Get(store.VersionOf(a)).Tag, "new contents have a new tag")
	want(t, errors.Is(errorOf(file.ReadAt(make([]byte, 1), 0)), store.ErrChanged), "a replaced file is not read")
}

func sinkFor(dst string) store.Sink { return must.Get(must.Get(store.For(dst)).Sink(dst, false)) }

// begin begins a run as the executor does.
func begin(t *testing.T, dst string) store.Sink {
	sink := sinkFor(dst)
	must.OK(t, sink.Check(100))
	defer must.Get(store.LockSetup(t.Context(), sink))()
	must.OK(t, errors.Join(sink.Reset(), sink.Save(store.RunRecord, []byte("{}"))))
	return sink
}

func testLocks(t *testing.T, dir string) {
	dst := store.Join(dir, "out")
	first, second := begin(t, dst), sinkFor(dst)
	unlock := must.Get(first.Lock("a.lock"))
	want(t, errors.Is(errorOf(second.Lock("a.lock")), store.ErrLocked) && store.Busy(second), "a lock excludes others")
	must.OK(t, errors.Join(first.Save("journal", []byte("1")), first.Save(store.RunRecord, nil), second.Close()))
	want(t, store.Exists(store.Join(first.Staging(), "journal")), "Close spares a staging that is in use")
	unlock()
	want(t, !store.Busy(second), "an unlocked lock is free")
	must.OK(t, first.Close())
	want(t, len(store.Names(dir)) == 0, "the last Close leaves nothing")
}

func testRecords(t *testing.T, dir string) {
	dst := store.Join(dir, "out")
	want(t, sinkFor(dst).State() == store.Idle && len(store.Names(dir)) == 0, "a new sink is idle and has changed nothing")
	sink := begin(t, dst)
	path := store.Join(sink.Staging(), "journal")
	must.OK(t, errors.Join(sink.Save("journal", []byte("first")), sink.Save("journal", []byte("2")), send(sink, "file", "data"), sink.Close()))
	want(t, string(must.Get(store.ReadFile(path, 9))) == "2" && sinkFor(dst).State() == store.Writing, "an unfinished run outlives its process")
	sink = begin(t, dst)
	want(t, !store.Exists(path) && !sink.Has("file", 4), "Reset discards records and files")
}

// send writes a file from its end, and leaves out its zeros.
func send(sink store.Sink, name, text string) error {
	err := sink.Create(name, int64(len(text)))
	for at, b := range slices.Backward([]byte(text)) {
		if b != 0 {
			err = errors.Join(err, sink.WriteAt(name, []byte{b}, int64(at)), sink.WriteBack(name, int64(at), 1, false))
		}
	}
	return errors.Join(err, sink.Sync(name), sink.Finish(name))
}

func passing() store.Publication {
	const marker = "marker"
	return store.Publication{Marker: marker, Verify: func(string) error { return nil }, CheckOld: func(string) (string, error) { return marker, nil }}
}

func testPublishing(t *testing.T, dir string) {
	dst, files := store.Join(dir, "out"), map[string]string{"marker": "m", "deep/er/weights": "a\x00b\x00\x00", "empty": ""}
	last := begin(t, dst)
	for name, text := range files {
		part := sinkFor(dst)
		must.OK(t, errors.Join(send(part, name, text), part.Close()))
		want(t, last.Has(name, int64(len(text))), "one process sees the files of another")
	}
	p := passing()
	p.Verify = func(staged string) error {
		want(t, maps.Equal(Contents(staged), files), "Verify is shown the whole output")
		return io.ErrUnexpectedEOF
	}
	want(t, errors.Is(last.Publish(p), io.ErrUnexpectedEOF) && !store.Exists(store.Join(dst, "marker")), "no marker without verification")
	must.OK(t, last.Close())

	last = sinkFor(dst)
	must.OK(t, last.Publish(passing()))
	want(t, last.State() == store.Idle, "a published output is idle")
	must.OK(t, last.Close())
	want(t, maps.Equal(Contents(dst), files) && !store.Exists(last.Staging()), "the output, and no staging")
}

func testReplacing(t *testing.T, dir string) {
	dst := store.Join(dir, "out")
	sink := begin(t, dst)
	must.OK(t, errors.Join(send(sink, "marker", "1"), send(sink, "stale/file", "1"), sink.Publish(passing()), sink.Close()))
	old := Contents(dst)

	sink, p := begin(t, dst), passing()
	must.OK(t, errors.Join(send(sink, "marker", "2"), send(sink, "fresh", "2")))
	p.CheckOld = func(string) (string, error) { return "", store.ErrExists }
	want(t, errors.Is(sink.Publish(p), store.ErrExists) && maps.Equal(Contents(dst), old), "nothing is replaced unless CheckOld passes")
	must.OK(t, errors.Join(sink.Publish(passing()), sink.Close()))
	want(t, maps.Equal(Contents(dst), map[string]string{"marker": "2", "fresh": "2"}), "just the new output")
}
