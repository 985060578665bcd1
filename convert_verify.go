package moeckpt

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/moeckpt/moeckpt/internal/engine/conversion"
	"github.com/moeckpt/moeckpt/internal/engine/device"
	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/shard/run"
	"github.com/moeckpt/moeckpt/verify"
)

// addVerification has a run verify its output, whole or in shares, and leave the report in the summary.
func (o ConvertOptions) addVerification(ctx context.Context, writing *run.Options, c *conversion.Conversion, on device.Started, summary *Summary) {
	check := func(dir string, part verify.Part, progress Progress) (*verify.Report, error) {
		report, err := c.Verify(ctx, dir, summary.Destination.Path, verify.Options{
			Device: on.Wait, Part: part, Jobs: o.Jobs, MaxMemory: o.MaxMemory, Progress: progress.ofChecks(),
		})
		on.WarnOfFallback(report)
		return report, err
	}
	writing.Verify = func(dir string) (err error) {
		if summary.Verification, err = check(dir, verify.Part{}, o.Progress); err != nil {
			return err
		}
		return failureOf(summary.Verification)
	}
	writing.Shares = &run.Shares{
		Verify: func(dir string, share run.Part) (encoded []byte, passed bool, err error) {
			part := verify.Part{Index: share.Index, Count: share.Count}
			report, err := check(dir, part, o.Progress.inShare(part))
			if err != nil {
				return nil, false, err
			}
			encoded, err = json.Marshal(report)
			return encoded, report.OK(), err
		},
		Conclude: func(encoded [][]byte) (err error) {
			if summary.Verification, err = mergeReports(encoded); err != nil {
				return err
			}
			return failureOf(summary.Verification)
		},
		Waiting: func(done, total int64) {
			if o.Progress != nil && done < total {
				o.Progress("waiting for other parts", done, total)
			}
		},
	}
}

// inShare makes each share's stages their own, since a process may verify several.
func (p Progress) inShare(part verify.Part) Progress {
	if p == nil {
		return nil
	}
	return func(stage string, done, total int64) { p(fmt.Sprintf("%s of share %v", stage, part), done, total) }
}

func mergeReports(encoded [][]byte) (*verify.Report, error) {
	reports := make([]*verify.Report, len(encoded))
	for i, data := range encoded {
		reports[i] = new(verify.Report)
		if err := json.Unmarshal(data, reports[i]); err != nil {
			return nil, fmt.Errorf("the report of a share is damaged: %w", err)
		}
	}
	return verify.Merge(reports...)
}

// failureOf returns the ErrDifferent of a report that failed. A source that cannot be run is named as the cause.
func failureOf(report *verify.Report) error {
	switch findings := report.Findings; {
	case report.OK():
		return nil
	case len(findings) != 1 || !findings[0].NotFinite:
		return ErrDifferent
	case findings[0].Tensor == "":
		return errkind.Errorf(ErrDifferent, "the output cannot be verified: the source computes NaN or infinity in %s", findings[0].Place())
	default:
		return errkind.Errorf(ErrDifferent, "the output cannot be verified: the source holds NaN or infinity, in %s: %s", findings[0].File, findings[0].Tensor)
	}
}
