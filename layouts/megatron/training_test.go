package megatron_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/fixtures"
)

func wantArgs(t *testing.T, dir string, want map[string]any) {
	t.Helper()
	args := argsIn(readTorch(rankFiles(dir)[0]))
	for key, value := range want {
		if got, _ := args.Get(key); got != value {
			t.Errorf("%s is %v; want %v", key, got, value)
		}
	}
}

func TestTrainingFlagsFollowTheConfig(t *testing.T) {
	for _, to := range []string{"megatron", "megatron-dist", "mindspeed"} {
		flags := flagsOf(convert(t, twin(t, "mixtral"), options{To: to}))
		wantText(t, flags, "\n--hidden-dropout 0\n--attention-dropout 0\n", "--moe-aux-loss-coeff. The config has router_aux_loss_coef 0.001", "--moe-router-dtype fp32 is")
		if strings.Contains(flags, "\n--moe-aux") || strings.Contains(flags, "\n--moe-input-jitter") || strings.Contains(flags, "starts over") {
			t.Error(flags)
		}
		wantText(t, flagsOf(convert(t, twin(t, "glm4_moe"), options{To: to})), "\n--moe-router-dtype fp32\n", "--moe-router-bias-update-rate 0 keeps")
	}
	out := convert(t, variant(t, "mixtral", map[string]any{"attention_dropout": 0.25, "router_jitter_noise": 0.01}), options{To: "megatron"})
	wantText(t, flagsOf(out), "\n--hidden-dropout 0\n--attention-dropout 0.25\n", "\n--moe-input-jitter-eps 0.01\n")
	wantArgs(t, out, map[string]any{"hidden_dropout": 0.0, "attention_dropout": 0.25})
}

func TestTrainingFlagsFollowTheSourcesRun(t *testing.T) {
	source := withArgs(t, map[string]any{
		"hidden_dropout": 0.1, "attention_dropout": 0.2, "moe_router_dtype": "fp64", "moe_z_loss_coeff": "1\n--injected",
		"moe_router_load_balancing_type": &pickle.List{Items: []any{"aux_loss", "seq_aux_loss"}}, "moe_aux_loss_coeff": &pickle.List{Items: []any{0.01, 0.001}},
	})
	for _, o := range []options{{}, {To: "megatron-dist"}, {To: "mindspeed"}} {
		o.Config = twin(t, "qwen3_moe")
		flags := flagsOf(convert(t, source, o))
		wantText(t, flags, "\n--hidden-dropout 0.1\n--attention-dropout 0.2\n--moe-aux-loss-coeff 0.01 0.001\n", "\n--moe-router-dtype fp64\n")
		if strings.Contains(flags, "injected") || strings.Count(flags, "\n--moe-router-load-balancing-type") != 1 {
			t.Error(flags)
		}
	}
}

func TestExportWithNoConfigKeepsDropoutAndAuxiliaryLoss(t *testing.T) {
	source := withArgs(t, map[string]any{"attention_dropout": 0.2, "moe_aux_loss_coeff": 0.01})
	config := open(t, convert(t, source, options{To: "hf"}), "").Model.Config
	for key, want := range map[string]any{"attention_dropout": 0.2, "router_aux_loss_coef": 0.01, "hidden_dropout": nil} {
		if got, _ := config.Get(key); got != want {
			t.Errorf("%s is %v; want %v", key, got, want)
		}
	}
}

func TestReleaseStartsOver(t *testing.T) {
	source := fixtures.Path(t, "megatron/mixtral-torch-tp1-dp2-optim")
	wantArgs(t, source, map[string]any{"consumed_train_samples": 28})
	var warnings []string
	o := weightsOnly(options{Warn: func(warning string) { warnings = append(warnings, warning) }})
	wantArgs(t, convert(t, source, o), map[string]any{"consumed_train_samples": 0})
	wantText(t, fmt.Sprint(warnings), "at iteration 7", "starts over")

	counters := map[string]any{"consumed_valid_samples": 5, "skipped_train_samples": 5, "iteration": 5, "curr_iteration": 5, "num_floating_point_operations_so_far": 5e9}
	out := convert(t, withArgs(t, counters), options{})
	for key := range counters {
		wantArgs(t, out, map[string]any{key: 0})
	}
}
