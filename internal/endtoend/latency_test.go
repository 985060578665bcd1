package endtoend

import (
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/storetest"
)

// The store does not call itself remote, as a mounted one does not.
func TestSlowStorageIsReadInFewCalls(t *testing.T) {
	const fixture = "megatron/qwen3_moe-torch-tp1"
	src, memory := uploaded(t, fixture)
	scheme, _, _ := strings.Cut(src, "://")
	slow := &storetest.Faults{OnCall: func(int) { time.Sleep(5 * time.Millisecond) }}
	store.Register(scheme, slow.Wrap(memory))
	o, planned := to("hf", noGrid), 0
	want := tree(t, convert(t, fixtures.Path(t, fixture), o))
	o.Progress = onceWriting(func() { planned = slow.Calls() })
	if !maps.Equal(want, tree(t, convert(t, src, o))) {
		t.Error("the output differs")
	}
	// The fixture has over 60 tensors.
	if calls := slow.Calls() - planned; calls > 20 {
		t.Errorf("%d reads after the headers", calls)
	}
}
