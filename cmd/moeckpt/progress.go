package main

import (
	"fmt"
	"strings"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/moeckpt/moeckpt/internal/units"
)

// lineEvery is how often progress is logged when standard error is not a terminal.
const lineEvery = 10 * time.Second

// progress follows one stage of a command.
type progress struct {
	stage string
	bar   *progressbar.ProgressBar // nil off a terminal
	// A resumed run does not start from zero, so the rate and the bar count from the first report.
	began, logged time.Time
	first         int64
}

// report implements moeckpt.Progress.
func (t *terminal) report(stage string, done, total int64) {
	if strings.HasPrefix(stage, "verifying") {
		limitGarbage()
	}
	if t.quiet || total <= 0 {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	if t.progress == nil || t.progress.stage != stage {
		t.clearBar()
		t.progress = &progress{stage: stage, began: now, logged: now, first: done}
		if t.interactive {
			t.progress.bar = t.newBar(stage, max(total-done, 1))
		}
	}
	switch p := t.progress; {
	case p.bar != nil:
		_ = p.bar.Set64(min(done, total) - p.first) // A bar that cannot be drawn is no reason to stop.
	case now.Sub(p.logged) >= lineEvery && done > p.first:
		p.logged = now
		rate := float64(done-p.first) / now.Sub(p.began).Seconds()
		left := time.Duration(float64(total-done) / rate * float64(time.Second)).Round(time.Second)
		fmt.Fprintf(t.err, "%s: %d%%, %s of %s, %s/s, %v left\n", stage, 100*done/total, units.Bytes(done), units.Bytes(total), units.Bytes(int64(rate)), left)
	}
}

func (t *terminal) newBar(stage string, total int64) *progressbar.ProgressBar {
	return progressbar.NewOptions64(total,
		progressbar.OptionSetWriter(t.err),
		progressbar.OptionSetDescription(stage),
		progressbar.OptionShowBytes(true),
		progressbar.OptionShowCount(),
		progressbar.OptionSetPredictTime(true),
		progressbar.OptionFullWidth(),
		progressbar.OptionThrottle(100*time.Millisecond),
		progressbar.OptionClearOnFinish(),
	)
}

func (t *terminal) endProgress() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.clearBar()
	t.progress = nil
}

func (t *terminal) clearBar() {
	if t.progress != nil && t.progress.bar != nil {
		_ = t.progress.bar.Clear()
	}
}
