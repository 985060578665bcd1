package hub

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/moeckpt/moeckpt/internal/hfenv"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/hub/hubtest"
	"github.com/moeckpt/moeckpt/internal/store/storetest"
)

const pinned = "hf://org/model@" + hubtest.Commit

var files = map[string]string{"config.json": "{}", "weights": "0123456789", "sub dir/a#b?.txt": "odd", "empty": ""}

type world struct {
	*hubtest.Server
	storetest.Network
	dir   string
	waits []time.Duration
}

func write(t *testing.T, path, text string) {
	must.OK(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o777), storetest.Put(path, text)))
}

func start(t *testing.T) *world {
	w, s := &world{dir: t.TempDir()}, new(Store)
	w.Server = hubtest.Start(t, w.Wrap)
	for name, text := range files {
		write(t, filepath.Join(w.dir, name), text)
	}
	w.Add("org/model", w.dir)
	w.Add("gated/model", w.dir)
	s.Retrier.Sleep = func(d time.Duration) { w.waits = append(w.waits, d) }
	store.Register("hf", s)
	return w
}

func open(t *testing.T, path string) *store.File {
	pool := store.NewPool()
	t.Cleanup(func() { pool.Close() })
	return must.Get(pool.Open(path))
}

func middle(file *store.File) (string, error) {
	data := make([]byte, 4)
	_, err := file.ReadAt(data, 3)
	return string(data), err
}

func TestRevisionsArePinned(t *testing.T) {
	start(t)
	for path, want := range map[string]string{
		"hf://org/model": pinned, "hf://org/model@main/": pinned, pinned: pinned,
		"hf://org/model@refs/pr/1/weights": pinned + "/weights", "hf://org/model@release%2F1": pinned,
	} {
		if got := must.Get(store.Pin(path)); got != want {
			t.Errorf("%s: got %s", path, got)
		}
	}
	if got := storetest.Contents(pinned); !maps.Equal(got, files) {
		t.Errorf("got %q", got)
	}
}

func TestFaultsAreRetried(t *testing.T) {
	page := func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.Method == http.MethodHead {
			server.ServeHTTP(w, r)
		} else {
			_, _ = w.Write([]byte("<html>try again later</html>"))
		}
	}
	for name, fault := range map[string]storetest.Fault{
		"cut": storetest.CutBody, "lost": storetest.LoseAnswer, "whole": storetest.IgnoreRange, "503": storetest.Status(503), "page": page,
	} {
		t.Run(name, func(t *testing.T) {
			start(t).Inject(storetest.FirstTries(fault))
			if got := must.Get(middle(open(t, must.Get(store.Pin("hf://org/model/weights"))))); got != "3456" {
				t.Errorf("got %q", got)
			}
		})
	}
}

func TestTheServersWaitIsKept(t *testing.T) {
	for _, header := range [][]string{{"Retry-After", "42"}, {"RateLimit", `"api";r=0;t=42`}} {
		w := start(t)
		w.Inject(storetest.FirstTries(storetest.Status(429, header...)))
		if must.Get(store.Pin("hf://org/model")); w.waits[0] != 42*time.Second {
			t.Errorf("%s: waited %v", header[0], w.waits)
		}
	}
}

func TestSignedURLsAreRenewedAndNeverShown(t *testing.T) {
	w := start(t)
	t.Setenv("HF_TOKEN", "granted") // The CDN refuses a request that has it.
	file := open(t, "hf://gated/model@"+hubtest.Commit+"/weights")
	must.Get(middle(file))
	before := w.Requests.Load()
	if must.Get(middle(file)); w.Requests.Load() != before+1 {
		t.Error("the file was resolved again")
	}
	w.Signature.Add(1)
	must.Get(middle(file))
	w.CDN.Close()
	if _, err := middle(file); !errors.Is(err, store.ErrUnavailable) || strings.Contains(err.Error(), "secret") || !slices.IsSorted(w.waits[1:]) {
		t.Errorf("got %v after waits of %v", err, w.waits)
	}
}

func TestTokenComesFromTheUsualPlaces(t *testing.T) {
	start(t)
	read := func() error {
		_, err := store.ReadFile("hf://gated/model/config.json", 9)
		return err
	}
	must.Fail(t, read(), "is gated", "set HF_TOKEN")
	write(t, os.Getenv("HF_HOME")+"/token", "granted\r\n")
	must.OK(t, read())
	t.Setenv("HF_TOKEN", "other")
	must.Fail(t, read(), "is gated", "check that your token")
	t.Setenv("HF_TOKEN", "granted")
	t.Setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "true")
	must.Fail(t, read(), "is gated")
}

func TestRefusalsSayWhatToDo(t *testing.T) {
	start(t)
	for path, want := range map[string]string{
		"hf://org/other": "no such repository, or a private one", "hf://org/model@v9": "no such revision",
		"hf://org": "want hf://OWNER/NAME", "hf://org/model@..%2F..": "want hf://OWNER/NAME",
	} {
		_, err := store.Pin(path)
		if must.Fail(t, err, path, want); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%v is not fs.ErrNotExist", err)
		}
	}
}

func TestAChangedFileIsNotRead(t *testing.T) {
	for _, text := range []string{"9876543210", "shorter"} {
		w, file := start(t), open(t, pinned+"/weights")
		must.Get(middle(file))
		write(t, w.dir+"/weights", text)
		must.OK(t, os.Chtimes(w.dir+"/weights", time.Time{}, time.Unix(1, 0)))
		if _, err := middle(file); !errors.Is(err, store.ErrChanged) {
			t.Errorf("%s: got %v", text, err)
		}
	}
}

func TestTheCacheIsUsed(t *testing.T) {
	w := start(t)
	root := hfenv.RepositoryDir("org/model")
	write(t, root+"/blobs/"+hubtest.ID("weights"), "abcdefghij")
	write(t, root+"/blobs/"+hubtest.ID("config.json"), "of another size")
	if got := storetest.Contents(pinned); got["weights"] != "abcdefghij" || got["config.json"] != "{}" {
		t.Errorf("got %q", got)
	}

	t.Setenv("HF_HUB_OFFLINE", "1")
	before := w.Requests.Load()
	_, err := store.Pin("hf://org/model")
	must.Fail(t, err, "is not in the cache", "HF_HUB_OFFLINE")
	write(t, root+"/refs/main", hubtest.Commit)
	write(t, root+"/snapshots/"+hubtest.Commit+"/config.json", "{}")
	if got := must.Get(store.Pin("hf://org/model")); got != root+"/snapshots/"+hubtest.Commit || w.Requests.Load() != before {
		t.Errorf("got %s, after %d requests", got, w.Requests.Load()-before)
	}
}

func FuzzListing(f *testing.F) {
	f.Add([]byte(`[{"type": "file", "path": "a/b", "size": 1, "lfs": {"oid": "../x"}}, {"type": "file", "path": "../a"}]`))
	f.Fuzz(func(t *testing.T, text []byte) {
		var entries []treeEntry
		_ = json.NewDecoder(bytes.NewReader(text)).Decode(&entries)
		s := &snapshot{tree: store.Tree{}, files: map[string]*file{}}
		for _, entry := range entries {
			_ = s.add(entry)
		}
		for name, file := range s.files {
			if !filepath.IsLocal(name) || strings.ContainsAny(file.id, "./") {
				t.Errorf("%q, or its id %q, leads out of the cache", name, file.id)
			}
		}
	})
}
