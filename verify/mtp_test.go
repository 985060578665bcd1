package verify_test

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify"
)

// mtpTwin has two ordinary layers, and then an MTP layer.
const mtpTwin = "families/hf/glm4_moe_lite"

// tamperedMTP changes what a layout's ranks hold of an MTP layer.
type tamperedMTP struct {
	verify.MTPRanks
	around func(*verify.MTP)
	blocks func(*verify.Layer)
}

func (r tamperedMTP) Layer(i int) (verify.Layer, error) {
	return tampered{Ranks: r.MTPRanks, layer: 2, change: r.blocks}.Layer(i)
}

func (r tamperedMTP) MTP(i int) (verify.MTP, error) {
	mtp, err := r.MTPRanks.MTP(i)
	if r.around != nil {
		r.around(&mtp)
	}
	return mtp, err
}

func onEachRank(change func(verify.Share)) func(*verify.MTP) {
	return func(mtp *verify.MTP) {
		for _, rank := range mtp.Ranks {
			change(rank)
		}
	}
}

func swapHalves(rank verify.Share) {
	w := rank[model.MTPProjection]
	rank[model.MTPProjection] = verify.Join(1, w.Chunk(1, 1, 2), w.Chunk(1, 0, 2))
}

func TestFaultsInAnMTPLayerAreLocated(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		a, b := fixture(t, mtpTwin), converted(t, mtpTwin, to("megatron", layouts.Grid{TP: 2, PP: 2, EP: 2}))
		o := verify.Options{Checks: forwardChecks, Device: on(device)}
		wantOK(t, run(t, a, b, o))
		for _, f := range []struct {
			tamperedMTP
			place, cause string
		}{
			{tamperedMTP{around: onEachRank(swapHalves)}, "layer 2 mtp projection", "halves swapped"},
			{tamperedMTP{around: func(m *verify.MTP) { m.Ranks[0], m.Ranks[1] = m.Ranks[1], m.Ranks[0] }}, "layer 2 mtp projection", "rows of the mtp projection are out of order"},
			{tamperedMTP{around: onEachRank(func(s verify.Share) { s[model.MTPHiddenNorm] = s[model.MTPEmbeddingNorm] })}, "layer 2 mtp projection, norm", "the mtp hidden norm differs"},
			{tamperedMTP{around: onEachRank(func(s verify.Share) { s[model.MTPFinalNorm] = s[model.MTPHiddenNorm] })}, "layer 2 mtp final norm", "the mtp final norm differs"},
			{tamperedMTP{around: func(m *verify.MTP) { m.Embedding[0] = m.Embedding[1] }}, "layer 2 mtp embedding", "the embedding differs"},
			{tamperedMTP{blocks: func(l *verify.Layer) { e := shares(l, 7)[0]; e.Gate, e.Up = e.Up, e.Gate }}, "layer 2 moe expert 7", "gate and up rows mixed"},
		} {
			faulty := *b
			f.MTPRanks = b.Ranks.(verify.MTPRanks)
			faulty.Ranks = f.tamperedMTP
			report := run(t, a, &faulty, o)
			if wantText(t, report, false, f.place); !strings.HasPrefix(report.Findings[0].Cause, f.cause) || !strings.Contains(report.Findings[0].File, "mp_rank_0") {
				t.Errorf("want %q and a file, got:\n%s", f.cause, text(t, report))
			}
		}
	})
}

func TestRecordedMTPLogits(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		a, dump := fixture(t, mtpTwin), filepath.Join(t.TempDir(), "dump.safetensors")
		faulty := *a
		faulty.Ranks = tamperedMTP{MTPRanks: a.Ranks.(verify.MTPRanks), around: onEachRank(swapHalves)}
		o := to("hf", layouts.Grid{})
		o.Drop = []string{"mtp.*"}
		without := open(t, convert(t, fixtures.Path(t, mtpTwin), o), "")

		wantOK(t, run(t, a, nil, verify.Options{Dump: dump, Device: on(device)}))
		for _, recording := range []string{recordingOf(t, mtpTwin), dump} {
			o := verify.Options{Expect: recording, Device: on(device)}
			wantText(t, run(t, a, nil, o), true, "recorded mtp logits")
			wantText(t, run(t, &faulty, nil, o), false, "recorded mtp logits")
			wantOK(t, run(t, without, nil, o))
		}
	})
}
