package s3

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	sdk "github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/s3/s3test"
	"github.com/moeckpt/moeckpt/internal/store/storetest"
)

// start registers a store whose parts are so small that the suite's files are uploads of several.
func start(t *testing.T) (*s3test.Server, *storetest.Network, *Store) {
	network, s := new(storetest.Network), &Store{PartBytes: 2}
	server := s3test.Start(t, network.Wrap)
	server.LeastPart, server.Page, s.Retrier.Sleep = 2, 2, func(time.Duration) {}
	store.Register("s3", s)
	return server, network, s
}

var dirs atomic.Int64

func newDir(*testing.T) string { return fmt.Sprint(s3test.Bucket, "/a b+c/", dirs.Add(1)) }

func TestConformance(t *testing.T) {
	server, _, _ := start(t)
	storetest.Run(t, newDir)
	if server.Uploads() > 0 {
		t.Errorf("%d uploads are left", server.Uploads())
	}
}

// TestConformanceOfAServer is run by .ci/run, which starts SeaweedFS.
func TestConformanceOfAServer(t *testing.T) {
	port := os.Getenv("MOECKPT_TEST_S3_PORT")
	if port == "" {
		t.Skip("MOECKPT_TEST_S3_PORT names no server on loopback")
	}
	for name, value := range s3test.Environment("http://127.0.0.1:" + port) {
		t.Setenv(name, value)
	}
	s := new(Store)
	store.Register("s3", s)
	// The retries wait for a server that is still starting.
	must.OK(t, s.do(s3test.Bucket, func(r request) error {
		_, err := r.CreateBucket(r.ctx, &sdk.CreateBucketInput{Bucket: r.bucket})
		return err
	}))
	storetest.Run(t, newDir)
}

func TestFaultsAreRetried(t *testing.T) {
	errorInside200 := func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if r.Method != http.MethodPost && r.Header.Get("X-Amz-Copy-Source") == "" && !r.URL.Query().Has("list-type") {
			server.ServeHTTP(w, r)
		} else {
			_, _ = w.Write([]byte("<Error><Code>InternalError</Code></Error>"))
		}
	}
	for name, fault := range map[string]storetest.Fault{
		"cut": storetest.CutBody, "lost": storetest.LoseAnswer, "whole": storetest.IgnoreRange, "429": storetest.Status(429), "200": errorInside200,
	} {
		t.Run(name, func(t *testing.T) {
			_, network, _ := start(t)
			network.Inject(storetest.FirstTries(fault))
			storetest.Run(t, newDir)
		})
	}
}

func TestTheServersWaitAndRegionAreKept(t *testing.T) {
	_, network, s := start(t)
	var waits []time.Duration
	s.Retrier.Sleep = func(d time.Duration) { waits = append(waits, d) }
	network.Inject(storetest.FirstTries(storetest.Status(503, "Retry-After", "42")))
	if must.OK(t, storetest.Put(s3test.Bucket+"/a", "a")); !slices.Equal(waits, []time.Duration{42 * time.Second}) {
		t.Errorf("waited %v", waits)
	}
	network.Inject(func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if strings.Contains(r.Header.Get("Authorization"), "/eu-west-1/") {
			server.ServeHTTP(w, r)
		} else {
			storetest.Status(301, "X-Amz-Bucket-Region", "eu-west-1")(w, r, server)
		}
	})
	must.Get(store.ReadFile(s3test.Bucket+"/a", 1))
}

func TestADirectoryIsFoundBehindItsNamesakes(t *testing.T) {
	start(t)
	for _, key := range []string{"model-1", "model-2", "model.3", "model/weights"} {
		must.OK(t, storetest.Put(s3test.Bucket+"/"+key, ""))
	}
	if _, err := store.Stat(s3test.Bucket + "/mode"); !store.IsDir(s3test.Bucket+"/model") || !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the directory was not found, or %v", err)
	}
}

func TestAnOutageIsNotTakenForAnAbsentFile(t *testing.T) {
	_, network, _ := start(t)
	must.OK(t, storetest.Put(s3test.Bucket+"/weights", "w"))
	pool := store.NewPool()
	defer pool.Close()
	file := must.Get(pool.Open(s3test.Bucket + "/weights"))
	network.Inject(storetest.Status(500))
	_, _ = pool.Stat(s3test.Bucket + "/tokenizer.json")
	network.Inject(nil)
	_, err := file.ReadAt(make([]byte, 1), 0)
	must.Fail(t, err, "tokenizer.json", "500")
}

func TestALockEndsWithItsHolder(t *testing.T) {
	server, _, s := start(t)
	dst := newDir(t)
	first, second := must.Get(s.Sink(dst, false)).(*sink), must.Get(s.Sink(dst, false))
	unlockFirst := must.Get(first.Lock("a.lock"))
	server.Advance(2 * leaseTime)
	unlockSecond := must.Get(second.Lock("a.lock"))
	for l := range first.leases {
		l.renewed = l.renewed.Add(-2 * leaseTime)
	}
	must.Fail(t, first.Save("journal", []byte("1")), "another run took over")
	if unlockFirst(); !store.Busy(second) {
		t.Error("the first holder removed the second's lock")
	}
	unlockSecond()

	ended := exec.CommandContext(t.Context(), "true")
	must.OK(t, ended.Run())
	for process, free := range map[int]bool{ended.Process.Pid: machine() != "", os.Getpid(): false} {
		must.OK(t, second.(*sink).saveJSON("b.lock", holder{currentHeader, "other", machine(), process, 0}))
		if store.Busy(second) == free {
			t.Errorf("the lock of process %d: want free %v", process, free)
		}
	}
}

func TestWhatOthersPutInTheDestinationIsSpared(t *testing.T) {
	server, _, s := start(t)
	dst := newDir(t)
	sink := must.Get(s.Sink(dst, false)).(*sink)
	must.OK(t, sink.Save(store.RunRecord, []byte("{}")))
	for _, name := range []string{"a", "b", "marker"} {
		must.OK(t, errors.Join(sink.Begin(name, 2, false), sink.PutPart(name, 0, []byte("we"))))
	}
	err := sink.Publish(store.Publication{Marker: "marker", CheckOld: func(string) (string, error) { return "", storetest.Put(dst+"/b", "theirs") }})
	if got := storetest.Contents(dst); !errors.Is(err, store.ErrExists) || !maps.Equal(got, map[string]string{"a": "we", "b": "theirs"}) {
		t.Fatalf("got %v and %q", err, got)
	}
	must.OK(t, sink.Reset())
	if got := storetest.Contents(dst); !maps.Equal(got, map[string]string{"b": "theirs"}) || server.Uploads() > 0 {
		t.Errorf("starting again left %q and %d uploads", got, server.Uploads())
	}
}

func FuzzUploadRecord(f *testing.F) {
	f.Add([]byte(`{"format_version": 1, "id": "1", "name": "a", "size": 5, "part_bytes": 2}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		if u, err := decode[upload]("record", data); err == nil && (u.partCount() < 0 || u.partCount() > maxParts) {
			t.Errorf("%d parts", u.partCount())
		}
	})
}
