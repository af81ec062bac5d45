/* One decision from an exported graph, through ONNX Runtime's C API.
 *
 *     cc decide.c -I ORT/include -L ORT/lib -lonnxruntime -o decide
 *     ./decide door.onnx face=0.1,2.3,-1 radar=nan,nan,nan room=2
 */
#include <inttypes.h>
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const OrtApi *ort;

static void check(OrtStatus *status) {
    if (status) {
        fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
        exit(1);
    }
}

/* Every input is float32 (rows, width). This makes one row from "0.1,2.3,nan". */
static OrtValue *row_of(const char *text, OrtAllocator *allocator) {
    int64_t shape[2] = {1, 1};
    for (const char *c = text; *c; c++) shape[1] += *c == ',';
    OrtValue *row;
    float *values;
    check(ort->CreateTensorAsOrtValue(allocator, shape, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &row));
    check(ort->GetTensorMutableData(row, (void **)&values));
    for (int64_t i = 0; i < shape[1]; i++) {
        char *end;
        values[i] = strtof(text, &end);
        if (end == text || (*end && *end != ',')) {
            fprintf(stderr, "expected a number at \"%s\"\n", text);
            exit(2);
        }
        text = end + 1;
    }
    return row;
}

static void print(const char *name, OrtValue *output, int is_float) {
    OrtTensorTypeAndShapeInfo *info;
    size_t count;
    void *values;
    check(ort->GetTensorTypeAndShape(output, &info));
    check(ort->GetTensorShapeElementCount(info, &count));
    check(ort->GetTensorMutableData(output, &values));
    printf("%s", name);
    for (size_t i = 0; i < count; i++) {
        if (is_float) printf(" %.6f", ((float *)values)[i]);
        else printf(" %" PRId64, ((int64_t *)values)[i]);
    }
    printf("\n");
    ort->ReleaseTensorTypeAndShapeInfo(info);
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: decide GRAPH.onnx INPUT=NUMBER,NUMBER...\n");
        return 2;
    }
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    OrtEnv *env;
    OrtSessionOptions *options;
    OrtSession *session;
    OrtAllocator *allocator;
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "edgefuse", &env));
    check(ort->DisableTelemetryEvents(env));
    check(ort->CreateSessionOptions(&options));
    check(ort->SetIntraOpNumThreads(options, 1));
    check(ort->CreateSession(env, argv[1], options, &session));
    check(ort->GetAllocatorWithDefaultOptions(&allocator));

    const int n_inputs = argc - 2;
    const char *names[n_inputs];
    OrtValue *inputs[n_inputs];
    for (int i = 0; i < n_inputs; i++) {
        char *equals = strrchr(argv[i + 2], '=');
        if (!equals) {
            fprintf(stderr, "expected INPUT=NUMBERS, not \"%s\"\n", argv[i + 2]);
            return 2;
        }
        *equals = '\0';
        names[i] = argv[i + 2];
        inputs[i] = row_of(equals + 1, allocator);
    }

    const char *wanted[] = {"probabilities", "label", "action"};
    OrtValue *outputs[3] = {NULL};
    check(ort->Run(session, NULL, names, (const OrtValue *const *)inputs, n_inputs, wanted, 3, outputs));
    for (int i = 0; i < 3; i++) {
        print(wanted[i], outputs[i], i == 0);
        ort->ReleaseValue(outputs[i]);
    }
    for (int i = 0; i < n_inputs; i++) ort->ReleaseValue(inputs[i]);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(env);
    return 0;
}
