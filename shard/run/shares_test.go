package run

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/storetest"
)

const threeParts = 3

var errWrong = errors.New("wrong")

// A cluster runs the parts of one output, and notes what they verify.
type cluster struct {
	t     *testing.T
	dst   string
	store store.Store
	// wrong is the share that fails, or -1.
	wrong int

	mu       sync.Mutex
	verified []int
}

func newCluster(t *testing.T, memory bool) *cluster {
	c := &cluster{t: t, dst: filepath.Join(t.TempDir(), "out"), store: quiet(), wrong: -1}
	if memory {
		objects, bucket := storetest.NewMemory()
		c.store, c.dst = objects, bucket+"/out"
	}
	return c
}

func (c *cluster) options(index int) Options {
	o := options(c.store)
	o.Part, o.Verify = Part{Index: index, Count: threeParts}, func(string) error { return nil }
	o.Shares = &Shares{
		Verify: func(dir string, share Part) ([]byte, bool, error) {
			c.mu.Lock()
			defer c.mu.Unlock()
			if m, err := manifest.Read(dir); m == nil {
				return nil, false, fmt.Errorf("the output is not whole: %w", err)
			}
			c.verified = append(c.verified, share.Index)
			return fmt.Append(nil, share.Index), share.Index != c.wrong, nil
		},
		Conclude: func(reports [][]byte) error {
			if got := fmt.Sprintf("%s", reports); slices.ContainsFunc(reports, func(r []byte) bool { return string(r) == fmt.Sprint(c.wrong) }) {
				return errWrong
			} else if got != "[0 1 2]" {
				c.t.Errorf("concluded from the reports %s", got)
			}
			return nil
		},
		Waiting: func(_, _ int64) {},
	}
	return o
}

func (c *cluster) run(o Options) (*Result, error) {
	return Run(c.t.Context(), newPlan(c.t, 1), c.dst, o)
}

// write has some parts write in turn.
func (c *cluster) write(parts ...int) {
	c.t.Helper()
	for _, index := range parts {
		if result := must.Get(c.run(c.options(index))); len(result.Waiting) == 0 || len(result.Verified) > 0 {
			c.t.Fatalf("part %d: %+v, want it to leave", index, result)
		}
	}
}

// together runs all parts, and lets none write before all have begun.
func (c *cluster) together(change func(*Options)) (results [threeParts]*Result, errs [threeParts]error) {
	var begun, ended sync.WaitGroup
	begun.Add(threeParts)
	for index := range threeParts {
		o, arrive := c.options(index), sync.OnceFunc(begun.Done)
		o.CheckSource = func(Part) error { arrive(); begun.Wait(); return nil }
		change(&o)
		ended.Go(func() {
			defer arrive()
			results[index], errs[index] = c.run(o)
		})
	}
	ended.Wait()
	return results, errs
}

func (c *cluster) wantVerified(shares ...int) {
	c.t.Helper()
	if slices.Sort(c.verified); !slices.Equal(c.verified, shares) {
		c.t.Fatalf("verified the shares %v, want %v", c.verified, shares)
	}
	c.verified = nil
}

func (c *cluster) published() bool { return store.Exists(store.Join(c.dst, marker)) }

// stopAt returns options under which a part dies as it comes to a share.
func (c *cluster) stopAt(index, share int) Options {
	o := c.options(index)
	verify := o.Shares.Verify
	o.Shares.Verify = func(dir string, p Part) ([]byte, bool, error) {
		if p.Index == share {
			return nil, false, context.Canceled
		}
		return verify(dir, p)
	}
	return o
}

func TestPartsSideBySideVerifyTheirOwnShares(t *testing.T) {
	want := undisturbed(t, newPlan(t, 1))
	for round := range 6 {
		c, publishers := newCluster(t, round%2 == 1), 0
		results, errs := c.together(func(*Options) {})
		must.OK(t, errors.Join(errs[:]...))
		for index, result := range results {
			if !slices.Equal(result.Verified, []int{index}) {
				t.Errorf("part %d verified %v", index, result.Verified)
			}
			if result.Published {
				publishers++
			}
		}
		if checkFinished(t, c.dst, want); publishers != 1 {
			t.Fatalf("%d parts published", publishers)
		}
	}
}

func TestPartsThatStartAtAnyTimeVerifyEachShareOnce(t *testing.T) {
	want := undisturbed(t, newPlan(t, 1))
	for round := range 14 / stride() {
		c := newCluster(t, round%2 == 1)
		var ended sync.WaitGroup
		for index := range threeParts {
			ended.Go(func() {
				time.Sleep(time.Duration(index*round) * 200 * time.Microsecond)
				if _, err := c.run(c.options(index)); err != nil {
					t.Error(err)
				}
			})
		}
		ended.Wait()
		c.wantVerified(0, 1, 2)
		checkFinished(t, c.dst, want)
	}
}

func TestAFailedShareStopsPublishingAndIsTriedAgain(t *testing.T) {
	for round := range 2 * threeParts {
		c := newCluster(t, round >= threeParts)
		c.wrong = round % threeParts
		if _, errs := c.together(func(*Options) {}); !errors.Is(errs[c.wrong], errWrong) || c.published() {
			t.Fatalf("share %d: %v, published: %v", c.wrong, errs, c.published())
		}
		c.wantVerified(0, 1, 2)
		_, err := c.run(c.options(0))
		must.Fail(t, err, "wrong")
		c.wantVerified(c.wrong)
		c.wrong = -1
		must.Get(c.run(c.options(0)))
		c.wantVerified(round % threeParts)
		checkFinished(t, c.dst, undisturbed(t, newPlan(t, 1)))
	}
}

func TestResultsHoldOnlyForTheOutputThatWasVerified(t *testing.T) {
	staged := func(c *cluster) string {
		return filepath.Join(c.dst+store.BesideStaging, store.DataDir, "release/rank1/weights")
	}
	touch := func(c *cluster) { must.OK(t, os.Chtimes(staged(c), time.Now(), time.Now().Add(time.Hour))) }
	record := func(text string) func(*cluster) {
		return func(c *cluster) {
			must.OK(t, os.WriteFile(filepath.Join(c.dst+store.BesideStaging, shareName(2)), []byte(text), 0o666))
		}
	}
	for _, test := range []struct {
		change func(*cluster)
		again  []int
	}{
		{func(*cluster) {}, []int{1}}, {touch, []int{0, 1, 2}}, {record("{"), []int{1, 2}}, {record(`{"format_version":99}`), []int{1, 2}},
	} {
		c := newCluster(t, false)
		c.write(0, 1)
		_, err := c.run(c.stopAt(2, 1))
		must.Fail(t, err, "canceled")
		c.wantVerified(0, 2)
		test.change(c)
		must.Get(c.run(c.options(2)))
		c.wantVerified(test.again...)
		checkFinished(t, c.dst, undisturbed(t, newPlan(t, 1)))
	}

	c := newCluster(t, false)
	c.write(0, 1)
	o := c.options(2)
	o.Shares.Verify = func(string, Part) ([]byte, bool, error) { touch(c); return []byte("2"), true, nil }
	_, err := c.run(o)
	must.Fail(t, err, "changed while it was being verified")
	must.OK(t, os.Remove(staged(c)))
	_, err = c.run(c.options(2))
	must.Fail(t, err, "since part 1 wrote it")
	plain := c.options(1)
	if plain.Verify = nil; !must.Get(c.run(plain)).Published {
		t.Error("a part that wrote again took the old seal for a living verifier")
	}
}

func TestNobodyWaitsForAPartThatDiesOrHangs(t *testing.T) {
	for _, hangs := range []bool{false, true} {
		c := newCluster(t, false)
		c.write(0)
		begun, released, ended := make(chan bool), make(chan bool), make(chan error)
		release, slow, waiter := sync.OnceFunc(func() { close(released) }), c.options(1), c.options(2)
		slow.CheckSource = func(Part) error { close(begun); <-released; return context.Canceled }
		go func() { _, err := c.run(slow); ended <- err }()
		<-begun
		looks := 0
		waiter.Shares.Waiting = func(_, _ int64) {
			if looks++; looks == 3 && !hangs {
				release()
			}
		}
		if hangs {
			waiter.patience = 10 * time.Millisecond
		}
		if result := must.Get(c.run(waiter)); !slices.Equal(result.Waiting, []int{1}) || !hangs && looks < 3 {
			t.Fatalf("%+v after %d looks", result, looks)
		}
		release()
		must.Fail(t, <-ended, "canceled")
		must.Get(c.run(c.options(1)))
		c.wantVerified(0, 1, 2)
		checkFinished(t, c.dst, undisturbed(t, newPlan(t, 1)))
	}
}

func TestPartsThatAreNotAskedToVerify(t *testing.T) {
	for round := range 2 * threeParts {
		c := newCluster(t, round%2 == 1)
		_, errs := c.together(func(o *Options) {
			if o.Part.Index != round%threeParts {
				o.Verify = nil
			}
		})
		must.OK(t, errors.Join(errs[:]...))
		c.wantVerified(0, 1, 2)
		checkFinished(t, c.dst, undisturbed(t, newPlan(t, 1)))
	}

	c, warned := newCluster(t, false), false
	c.write(0, 1)
	last := c.options(2)
	last.Verify, last.Warn = nil, func(string) { warned = true }
	if result := must.Get(c.run(last)); !result.Published || !warned {
		t.Errorf("%+v, warned: %v", result, warned)
	}
}

func TestTheLastVerifierIsKilledAtEachCall(t *testing.T) {
	want := undisturbed(t, newPlan(t, 1))
	for _, memory := range []bool{false, true} {
		for call, reached := 1, true; reached; call += 2*stride() - 1 {
			c, f := newCluster(t, memory), new(storetest.Faults)
			c.write(0, 1)
			o := c.options(2)
			if o.store = f.Local(); memory {
				o.store = f.Wrap(c.store)
			}
			o.Shares.Waiting = func(_, _ int64) { f.At, f.Die = f.Calls()+call, true }
			_, _ = c.run(o)
			if f.Crash(); c.published() && len(c.verified) < threeParts {
				t.Fatalf("killed at call %d: published after the shares %v", call, c.verified)
			}
			reached = f.Reached()
			must.Get(c.run(c.options(2)))
			if len(c.verified) > threeParts+1 {
				t.Errorf("killed at call %d: verified the shares %v", call, c.verified)
			}
			c.verified = slices.Compact(c.verified)
			c.wantVerified(0, 1, 2)
			checkFinished(t, c.dst, want)
		}
	}
}

// runLarge runs a part on a source that is opened anew, and that a moeckpt.json may record.
func (c *cluster) runLarge(source string, index int, recorded *manifest.File) (warnings []string, err error) {
	plan, large := openLarge(c.t, source)
	o := c.options(index)
	o.Inputs, o.Warn = []Input{{File: large.Inputs[0].File, Recorded: recorded}}, func(warning string) { warnings = append(warnings, warning) }
	_, err = Run(c.t.Context(), plan, c.dst, o)
	return warnings, err
}

func TestSharesAreNeverVerifiedAgainstAMixedSource(t *testing.T) {
	source, c := largeSource(t), newCluster(t, false)
	must.Get(c.runLarge(source, 0, nil))
	flipQuietly(t, source, unsampled)
	must.Get(c.runLarge(source, 1, nil))
	if _, err := c.runLarge(source, 2, nil); !errors.Is(err, ErrSourceChanged) {
		t.Fatal(err)
	}
	c.wantVerified()
}

func TestTheVerifierThatPublishesWarnsOfADamagedSource(t *testing.T) {
	source, c := largeSource(t), newCluster(t, false)
	for index := range threeParts {
		warnings := must.Get(c.runLarge(source, index, &manifest.File{Size: largeHeader + 2*largeTensor, CRC32: 1}))
		if (len(warnings) == 1) != (index == threeParts-1) {
			t.Errorf("part %d warns of %q", index, warnings)
		}
	}
	c.wantVerified(0, 1, 2)
}
