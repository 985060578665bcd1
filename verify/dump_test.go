package verify_test

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/verify"
)

func TestABaselineIsNeverReplacedAfterAFailure(t *testing.T) {
	a, dir := fixture(t, "hf/qwen3_moe"), t.TempDir()
	baseline, other := filepath.Join(dir, "baseline"), filepath.Join(dir, "other name")
	read := func(path string) []byte {
		data, err := os.ReadFile(path)
		must.OK(t, err)
		return data
	}
	wantOK(t, run(t, a, nil, verify.Options{Dump: baseline}))
	must.OK(t, os.Link(baseline, other))
	recorded := read(baseline)

	faulty := withLayer(a, 2, func(l *verify.Layer) { l.MoE.Router = swapped(l.MoE.Router, 0, 3) })
	rescaled := reconfigured(t, "hf/qwen3_moe", keys{"use_sliding_window": true, "sliding_window": 4096})
	for _, report := range []*verify.Report{
		run(t, faulty, nil, verify.Options{Expect: baseline, Dump: baseline}),
		run(t, faulty, nil, verify.Options{Expect: other, Dump: baseline}),
		run(t, faulty, a, verify.Options{Dump: baseline}),
		run(t, a, rescaled, verify.Options{Dump: baseline, Seed: 1}),
	} {
		if wantText(t, report, false, "was not written"); !bytes.Equal(read(baseline), recorded) {
			t.Fatalf("the baseline changed after:\n%s", text(t, report))
		}
	}

	// The other name still has the old bytes, so nothing was written in place.
	wantOK(t, run(t, a, nil, verify.Options{Dump: baseline, Seed: 1}))
	if bytes.Equal(read(baseline), recorded) || !bytes.Equal(read(other), recorded) {
		t.Error("the baseline was not replaced by a new file")
	}
	a = reconfigured(t, "hf/qwen3_moe", nil)
	_, err := verify.Run(t.Context(), a, nil, verify.Options{Dump: filepath.Join(a.Name, "model-00001-of-00003.safetensors")})
	must.Fail(t, err, "is no recording")
}
