package s3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	sdk "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/logging"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/web"
)

// errCondition is the kind of a request whose If-Match or If-None-Match did not hold.
var errCondition = errors.New("a condition failed")

// A request is one attempt at one object or prefix.
type request struct {
	*sdk.Client
	ctx         context.Context
	bucket, key *string
}

func split(path string) (bucket, key string) {
	bucket, key, _ = strings.Cut(strings.TrimPrefix(store.Clean(path), "s3://"), "/")
	return bucket, key
}

// do makes a request, again if need be. The SDK's own retries would not cover the reading of a body.
func (s *Store) do(path string, try func(request) error) error {
	return s.Retrier.Do(path, func() error { return s.once(path, try) })
}

func (s *Store) once(path string, try func(request) error) error {
	bucket, key := split(path)
	if bucket == "" || bucket == "." || bucket == ".." {
		return fmt.Errorf("%s names no bucket; want s3://BUCKET/PREFIX", path)
	}
	client, err := s.clientFor(bucket)
	if err != nil {
		return web.Failure(path, "%w", err)
	}
	err = try(request{client, context.Background(), &bucket, &key})
	if _, ofSDK := errors.AsType[*smithy.OperationError](err); !ofSDK {
		return err
	}
	if answer := answerOf(err); answer != nil && s.followRegion(bucket, client, answer.Header.Get("X-Amz-Bucket-Region")) {
		return web.Again(errors.New("the bucket is in another region"))
	}
	return explain(path, err)
}

func (s *Store) clientFor(bucket string) (*sdk.Client, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.client == nil {
		client, err := newClient(context.Background())
		if err != nil {
			return nil, err
		}
		s.client, s.regional = client, map[string]*sdk.Client{}
	}
	return cmp.Or(s.regional[bucket], s.client), nil
}

// followRegion reports whether an answer names another region than was asked, and sends later requests there.
func (s *Store) followRegion(bucket string, asked *sdk.Client, region string) bool {
	if region == "" || region == asked.Options().Region {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.regional[bucket] = sdk.New(asked.Options(), func(o *sdk.Options) { o.Region = region })
	return true
}

func newClient(ctx context.Context) (*sdk.Client, error) {
	settings, err := config.LoadDefaultConfig(ctx, config.WithLogger(logging.Nop{}), config.WithHTTPClient(awshttp.NewBuildableClient()))
	if err != nil {
		return nil, fmt.Errorf("the AWS settings cannot be used: %w", err)
	}
	if _, err := settings.Credentials.Retrieve(ctx); err != nil {
		return nil, errNoCredentials(err)
	}
	settings.Region = cmp.Or(settings.Region, "us-east-1")
	return sdk.NewFromConfig(settings, func(o *sdk.Options) {
		if client, ok := o.HTTPClient.(*awshttp.BuildableClient); ok {
			o.HTTPClient = client.WithTransportOptions(web.Tune)
		}
		o.Retryer, o.RetryMaxAttempts, o.ContinueHeaderThresholdBytes = aws.NopRetryer{}, 0, -1
		o.UsePathStyle = o.BaseEndpoint != nil && os.Getenv("AWS_S3_FORCE_PATH_STYLE") != "false"
		// Not all services know the SDK's checksums. All check Content-MD5, which every write carries.
		o.RequestChecksumCalculation, o.ResponseChecksumValidation = aws.RequestChecksumCalculationWhenRequired, aws.ResponseChecksumValidationWhenRequired
	}), nil
}

func errNoCredentials(err error) error {
	// The role of the machine is the last place that the SDK tries, so its failure means that all are empty.
	if strings.Contains(err.Error(), "EC2 IMDS") {
		return errors.New("no AWS credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE")
	}
	return fmt.Errorf("the AWS credentials cannot be had; log in again, or check AWS_PROFILE: %w", err)
}

// unsignedPayload spares a part its SHA-256. The signature covers its Content-MD5.
func unsignedPayload(o *sdk.Options) {
	o.APIOptions = append(o.APIOptions, v4.SwapComputePayloadSHA256ForUnsignedPayloadMiddleware)
}

func answerOf(err error) *http.Response {
	if failed, ok := errors.AsType[*smithyhttp.ResponseError](err); ok && failed.Response != nil && failed.Response.Response != nil && failed.Response.StatusCode != 0 {
		return failed.Response.Response
	}
	return nil
}

var transientCodes = []string{"InternalError", "SlowDown", "RequestTimeout", "BadDigest", "IncompleteBody", "ConditionalRequestConflict", "OperationAborted"}

// explain turns an error of the SDK into one of a kind, which says what to do.
func explain(path string, err error) error {
	answer := answerOf(err)
	if unsent, ok := errors.AsType[*smithyhttp.RequestSendError](err); ok {
		return web.Again(fmt.Errorf("no answer: %w", cmp.Or(errors.Unwrap(unsent.Err), unsent.Err)))
	} else if answer == nil {
		return web.Failure(path, "%w", err)
	}
	status, code, message := answer.StatusCode, "", "a damaged answer"
	if refusal, ok := errors.AsType[smithy.APIError](err); ok {
		code, message = refusal.ErrorCode(), refusal.ErrorMessage()
	}
	switch bucket, _ := split(path); {
	case web.TransientStatus(status) || slices.Contains(transientCodes, code) || code == "":
		return &web.Transient{Err: fmt.Errorf("the server answered %d %s", status, cmp.Or(code, message)), After: web.RetryAfter(answer.Header)}
	case code == "NoSuchBucket":
		return web.Failure(path, "there is no bucket %s; check its name and AWS_ENDPOINT_URL", bucket)
	case status == http.StatusNotFound:
		return store.Missing(path)
	case status == http.StatusPreconditionFailed || status == http.StatusRequestedRangeNotSatisfiable:
		return errkind.Errorf(errCondition, "%w", web.Failure(path, "somebody else has written it"))
	case slices.Contains([]string{"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}, code):
		return errkind.Errorf(fs.ErrPermission, "%w", web.Failure(path, "the credentials were refused (%s); check or renew them", code))
	case status == http.StatusForbidden && code != "RequestTimeTooSkewed":
		operation, _ := errors.AsType[*smithy.OperationError](err)
		return errkind.Errorf(fs.ErrPermission, "%w", web.Failure(path, "access is denied; use credentials that allow %s in the bucket %s", operation.Operation(), bucket))
	}
	return web.Failure(path, "the server answered %d %s: %s", status, code, message)
}
